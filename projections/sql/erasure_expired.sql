-- An agent's own period goes before the ledger's.
INSERT INTO chosen
SELECT candidates.* EXCLUDE (hash) FROM candidates
LEFT JOIN (SELECT unnest($agents::VARCHAR[]) AS agent_id, unnest($times::TIMESTAMPTZ[]) AS before) own USING (agent_id)
WHERE received_at < $latest AND received_at < coalesce(own.before, $before::TIMESTAMPTZ)
