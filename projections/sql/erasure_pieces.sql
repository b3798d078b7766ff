-- Runs of neighbouring entries with the same labels. Labelled ones come last: if a long erasure is cut short,
-- they still lead a second attempt to the rest.
WITH labelled AS (
    SELECT partition, entry_index, if(kind = 'step', subject_id, NULL) AS subject,
        if(subject IS NULL, NULL, coalesce(r.classification, chosen.classification)) AS label
    FROM chosen LEFT JOIN (
        SELECT unnest($sessions::VARCHAR[]) AS session_id, unnest($steps::VARCHAR[]) AS step_id,
            unnest($classifications::VARCHAR[]) AS classification
    ) r USING (session_id, step_id)
)
SELECT partition, min(entry_index) AS start, max(entry_index) + 1, subject, label
FROM (
    SELECT *, entry_index - row_number() OVER (PARTITION BY partition, subject, label ORDER BY entry_index) AS run
    FROM labelled
)
GROUP BY partition, subject, label, run
ORDER BY subject IS NOT NULL, partition, start
