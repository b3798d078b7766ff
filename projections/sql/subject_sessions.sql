-- The sessions that have $subject and no other subject. Their unlabelled steps count as that subject's too.
SELECT session_id FROM entries
WHERE kind = 'step' AND subject_id IS NOT NULL AND session_id IN (SELECT session_id FROM entries WHERE subject_id = $subject)
GROUP BY session_id HAVING bool_and(subject_id = $subject)
