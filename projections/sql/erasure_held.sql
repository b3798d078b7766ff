-- The chosen entries that a hold keeps. A hold on a subject also keeps what is unlabelled in that subject's sessions,
-- and one on an agent the rejected records of its sessions. Any hold keeps a rejected or access record that names it.
SELECT partition, entry_index FROM chosen
WHERE session_id IN (SELECT unnest($sessions::VARCHAR[]))
    OR subject_id IN (SELECT unnest($subjects::VARCHAR[]))
    OR agent_id IN (SELECT unnest($agents::VARCHAR[]))
    OR (subject_id IS NULL AND session_id IN (
        SELECT session_id FROM session_owners WHERE subject_id IN (SELECT unnest($subjects::VARCHAR[]))
    ))
    OR (kind = 'rejected' AND session_id IN (
        SELECT session_id FROM session_owners WHERE agent_id IN (SELECT unnest($agents::VARCHAR[]))
    ))
    OR (partition, entry_index) IN (
        SELECT partition, entry_index FROM entry_owners
        WHERE list_contains(CASE field
            WHEN 'session_id' THEN $sessions::VARCHAR[]
            WHEN 'subject_id' THEN $subjects::VARCHAR[]
            ELSE $agents::VARCHAR[]
        END, id)
    )
