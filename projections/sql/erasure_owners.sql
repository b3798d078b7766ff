-- Whose the chosen entries are, beyond their own columns: by their session, and by the ids in their body.
CREATE TEMP TABLE session_owners AS
SELECT DISTINCT session_id, subject_id, agent_id FROM entries WHERE session_id IN (SELECT session_id FROM chosen);
CREATE TEMP TABLE entry_owners AS
SELECT partition, entry_index, 'subject_id' AS field, unnest(try_cast(metadata -> '$.subjects' AS VARCHAR[])) AS id
FROM entries SEMI JOIN chosen USING (partition, entry_index)
WHERE kind = 'step' AND starts_with(session_id, 'stepseal:access:');
