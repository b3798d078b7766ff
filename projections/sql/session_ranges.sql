-- Runs of sessions, in order, that hold about $bytes each, and the size of the largest step in each run.
WITH sized AS (
    SELECT session_id, 1024 + list_sum([
        strlen(content), strlen(error), strlen(input), strlen(context), strlen(output), strlen(reasoning),
        strlen(metadata), strlen(metrics), strlen(facts), strlen(provenance), 0
    ]) AS bytes
    FROM steps WHERE {where}
), counted AS (
    SELECT session_id, sum(sum(bytes)) OVER (ORDER BY session_id) AS so_far, max(bytes) AS largest
    FROM sized GROUP BY session_id
)
SELECT min(session_id), max(session_id), max(largest) FROM counted GROUP BY so_far // $bytes ORDER BY 1
