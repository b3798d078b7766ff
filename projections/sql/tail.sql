WITH newest AS (
    SELECT partition, entry_index
    FROM steps
    WHERE entry_index >= $first AND entry_index >= $starts[partition + 1] AND entry_index < $ends[partition + 1]
        AND {where}
    ORDER BY received_at DESC, partition DESC, entry_index DESC
    LIMIT $last
)
SELECT session_id, step_number, agent_id, stage, step_type, name, content, created_at, audit_id
FROM steps SEMI JOIN newest USING (partition, entry_index)
WHERE entry_index >= $first
ORDER BY max(received_at) OVER (PARTITION BY partition ORDER BY entry_index), partition, entry_index
