-- BM25 with k1 = 1.2 and b = 0.75. A phrase counts as one term.
WITH matches AS MATERIALIZED (
    SELECT clause, key, place, length, times FROM postings WHERE size = 1 AND {where}
    UNION ALL
    -- Each word's places are rotated back to where the phrase would start.
    SELECT clause, key, place, length,
        bit_count(bit_and((places::UBIGINT * 4294967297 >> shift::UBIGINT) & 4294967295)) AS starts
    FROM postings WHERE size > 1 AND {where}
    GROUP BY clause, size, key, place, length
    HAVING count(*) = size AND starts > 0
), weights AS (
    SELECT clause, ln(1 + ($steps - count(*) + 0.5) / (count(*) + 0.5)) AS idf, list_contains($required, clause) AS required
    FROM matches GROUP BY clause
)
SELECT key, any_value(place), round(sum(idf * times * 2.2 / (times + 1.2 * (0.25 + 0.75 * length / $average_words))), 6) AS score
FROM matches JOIN weights USING (clause)
GROUP BY key
HAVING count(*) FILTER (required) = len($required)
ORDER BY score DESC, key DESC
LIMIT $limit OFFSET $offset
