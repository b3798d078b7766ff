-- What an erasure is chosen from, and what it has chosen.
CREATE TEMP VIEW erasable AS FROM entries
WHERE kind IN ('step', 'conflict', 'rejected') AND NOT is_erased(agent_id, step_type);
CREATE TEMP VIEW candidates AS SELECT
    partition, entry_index, kind, session_id, step_id, step_number, subject_id, classification, agent_id, step_type,
    parent_id, attested_by, idempotency_key IS NOT NULL AS keyed, received_at, hash
FROM erasable;
CREATE TEMP TABLE chosen AS SELECT * EXCLUDE (hash) FROM candidates LIMIT 0;
-- Everything that a person could read in an entry.
CREATE TEMP VIEW texts AS SELECT
    partition, entry_index, kind, session_id, step_id, step_number,
    concat_ws(E'\n', content, input, output, context, error, reasoning, metadata, facts) AS text
FROM erasable;
