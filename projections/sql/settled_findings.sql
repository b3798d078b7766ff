FROM (
    SELECT flags.*, audit_id
    FROM flags JOIN query_table(coalesce(getvariable('checked_steps'), 'steps')) USING (session_id, step_number)
    WHERE epoch(received_at) <= $before
)
WHERE {where}
ORDER BY created_at, session_id, step_number, flag
