-- The chosen entries that a hold keeps. A hold on a subject also keeps what is unlabelled in that subject's sessions,
-- and one on an agent the rejected records of its sessions, which name no agent.
SELECT partition, entry_index FROM chosen
WHERE session_id IN (SELECT unnest($sessions::VARCHAR[]))
    OR subject_id IN (SELECT unnest($subjects::VARCHAR[]))
    OR agent_id IN (SELECT unnest($agents::VARCHAR[]))
    OR (subject_id IS NULL AND session_id IN (
        SELECT session_id FROM entries WHERE subject_id IN (SELECT unnest($subjects::VARCHAR[]))
    ))
    OR (kind = 'rejected' AND session_id IN (
        SELECT session_id FROM entries WHERE agent_id IN (SELECT unnest($agents::VARCHAR[]))
    ))
