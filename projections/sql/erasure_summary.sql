WITH marked AS (SELECT *, starts_with(session_id, 'stepseal:access:') AS is_access FROM chosen),
own AS (FROM marked WHERE kind = 'step' AND NOT is_access)
SELECT
    (SELECT count(*) FROM own) AS steps,
    count(*) FILTER (kind = 'conflict') AS conflicts,
    count(*) FILTER (kind = 'rejected') AS rejected,
    count(*) FILTER (kind = 'step' AND is_access) AS access_records,
    (SELECT count(DISTINCT session_id) FROM own) AS session_count,
    ARRAY(SELECT DISTINCT session_id FROM own ORDER BY session_id LIMIT $listed) AS sessions,
    ARRAY(SELECT {session_id: session_id, step_id: step_id} FROM own ORDER BY session_id, step_number LIMIT $listed) AS audit_ids,
    count(*) FILTER (keyed) AS keyed
FROM marked
