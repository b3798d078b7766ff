-- `places` has a bit for each position of the word in the step, modulo 32: enough to rule out nearly
-- every step in which the words of a phrase don't stand together, at a fraction of the size of a list.
COPY (
    WITH occurrences AS (
        SELECT key, len(words)::INTEGER AS length, unnest(words) AS word, unnest(range(len(words))) AS position
        FROM texts
    )
    SELECT word, key, length, count(*)::INTEGER AS times, bit_or(1::UINTEGER << (position & 31)::UINTEGER) AS places,
        NULL::VARCHAR AS session_id
    FROM occurrences WHERE word <> ''
    GROUP BY word, key, length
    UNION ALL
    -- Every step is also listed under the empty word, with its session.
    SELECT '', key, len(words)::INTEGER, 0, 0::UINTEGER, session_id FROM texts
    ORDER BY word, key
) TO $path (FORMAT parquet, PARQUET_VERSION v2, COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 65536)
