-- Unlabelled steps that stay in a session which loses a subject's step. They may be about that subject too.
SELECT count(*) FROM candidates ANTI JOIN chosen USING (partition, entry_index)
WHERE kind = 'step' AND subject_id IS NULL
    AND session_id IN (SELECT session_id FROM chosen WHERE subject_id IS NOT NULL)
