-- The queue is oldest first; with decided steps in it, newest first.
WITH decisions AS (
    SELECT session_id, parent_id AS step_id, substr(attested_by, length('approver:') + 1) AS approver,
        if(erased, 'erased', content ->> '$.decision') AS decision, content ->> '$.reason' AS reason, received_at AS decided_at
    FROM steps
    WHERE (step_type = 'human_decision' AND starts_with(attested_by, 'approver:')) OR (erased AND parent_id IS NOT NULL)
    QUALIFY row_number() OVER (PARTITION BY session_id, parent_id ORDER BY step_number) = 1
)
SELECT
    audit_id, session_id, step_number, agent_id, step_type, content, content_is_json, reasoning, subject_id,
    attested_by, hash, created_at,
    CASE WHEN decided_at IS NULL THEN 'pending' ELSE 'decided' END AS status,
    d.decision, approver, reason, decided_at
FROM steps
CROSS JOIN (SELECT CASE WHEN $status = 'pending' THEN 1 ELSE -1 END AS direction)
LEFT JOIN decisions d USING (session_id, step_id)
WHERE step_type IN ('recommendation', 'escalation') AND $status IN (status, 'all')
ORDER BY epoch_us(received_at) * direction, partition, entry_index * direction
LIMIT $limit OFFSET $offset
