-- Each step that has a subject, or had one until it was erased, with its classification as it is now. Those that a grant reaches are then deleted.
CREATE TABLE hidden_steps AS
SELECT e.session_id, e.step_number, coalesce(e.subject_id, e.classification) AS subject_id,
    coalesce(r.classification, e.classification, '') AS label
FROM every_entry e
LEFT JOIN (
    SELECT unnest($sessions::VARCHAR[]) AS session_id, unnest($steps::VARCHAR[]) AS step_id,
        unnest($classifications::VARCHAR[]) AS classification
) r USING (session_id, step_id)
WHERE e.kind = 'step' AND (e.subject_id IS NOT NULL OR starts_with(e.classification, 'stepseal:erased:'))
