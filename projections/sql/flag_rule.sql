SELECT DISTINCT ON (session_id, step_number)
    session_id, steps.step_number, getvariable('{rule}').flag, coalesce(detail::VARCHAR, ''),
    getvariable('{rule}').cause, getvariable('{rule}').remedy, agent_id, step_type, stage, created_at
FROM query_table(coalesce(getvariable('checked_steps'), 'steps')) steps JOIN {rule} USING (session_id, step_number)
