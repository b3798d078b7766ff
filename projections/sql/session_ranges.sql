-- Runs of sessions, in order, that hold about $steps steps each.
WITH counted AS (
    SELECT session_id, sum(count(*)) OVER (ORDER BY session_id) AS so_far FROM steps WHERE {where} GROUP BY session_id
)
SELECT min(session_id), max(session_id) FROM counted GROUP BY so_far // $steps ORDER BY 1
