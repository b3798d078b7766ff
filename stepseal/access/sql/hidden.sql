-- The steps that no grant covers. Grant.reaches follows the same rule.
CREATE TABLE hidden_steps AS
WITH consent AS (SELECT unnest($subjects::VARCHAR[]) AS subject_id, unnest($ceilings::INTEGER[]) AS ceiling),
levels AS (SELECT unnest($labels::VARCHAR[]) AS label, unnest($levels::INTEGER[]) AS level),
reclassified AS (
    SELECT unnest($sessions::VARCHAR[]) AS session_id, unnest($steps::VARCHAR[]) AS step_id,
        unnest($classifications::VARCHAR[]) AS classification
)
SELECT e.session_id, e.step_number
FROM every_entry e
LEFT JOIN consent c ON c.subject_id = e.subject_id
LEFT JOIN reclassified r ON r.session_id = e.session_id AND r.step_id = e.step_id
LEFT JOIN levels l ON l.label = lower(trim(coalesce(r.classification, e.classification, ''), ' '))
WHERE e.kind = 'step' AND e.subject_id IS NOT NULL AND coalesce(l.level, $highest) > coalesce(c.ceiling, -1)
