-- For each fact whose latest value is chosen: that step, and the older value that would take its place.
WITH asserted AS (
    SELECT subject_id, unnest(json_keys(facts)) AS key, generate_subscripts(json_keys(facts), 1) - 1 AS place,
        partition, entry_index, (partition, entry_index) IN (SELECT partition, entry_index FROM chosen) AS goes, arrived_at
    FROM asserting_steps() WHERE subject_id IN (SELECT subject_id FROM chosen)
), ranked AS (
    SELECT *, row_number() OVER (PARTITION BY subject_id, key ORDER BY arrived_at DESC, partition DESC, entry_index DESC) AS age
    FROM asserted
)
SELECT latest.partition, latest.entry_index, older.partition, older.entry_index, older.place
FROM ranked latest JOIN ranked older USING (subject_id, key)
WHERE latest.age = 1 AND latest.goes AND NOT older.goes
QUALIFY row_number() OVER (PARTITION BY subject_id, key ORDER BY older.age) = 1
