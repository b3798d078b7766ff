WITH compared AS MATERIALIZED (
    SELECT {key} AS key, session_id, score FROM steps LEFT JOIN scores ON digest = sha256(content) WHERE {where}
)
SELECT key, session_id, score, (SELECT count(score) / count(*) FROM compared) AS share
FROM compared WHERE score IS NOT NULL
ORDER BY score DESC, key DESC
LIMIT $limit OFFSET $offset
