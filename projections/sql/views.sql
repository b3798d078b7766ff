CREATE VIEW steps AS
SELECT
    session_id, step_number, agent_id, step_type, content, content_is_json, metadata, created_at,
    stage, name, parent_id, tool_call_id, input, context, output, error, reasoning,
    reasoning ->> '$.decision' AS decision,
    reasoning ->> '$.confidence' AS confidence,
    metrics, subject_id, purpose, classification, facts, provenance, idempotency_key, step_id,
    step_id || '.' || translate(to_base64(encode(session_id)), '+/=', '-_') AS audit_id,
    hash, prev_hash, received_at, attested_by, intact, partition, entry_index
FROM entries
WHERE kind = 'step' AND NOT starts_with(session_id, 'stepseal:access:');  -- Those are in access_log.

CREATE VIEW sessions AS
SELECT
    session_id,
    arg_min(agent_id, step_number) AS agent_id,
    count(*) AS step_count,
    count(*) FILTER (step_type = 'tool_call') AS tool_call_count,
    count(*) FILTER (step_type = 'reasoning') AS reasoning_count,
    min(created_at) AS started_at,
    max(created_at) AS last_step_at,
    (epoch_us(max(created_at)) - epoch_us(min(created_at))) / 1e6 AS duration_s,
    count(*) FILTER (step_type = 'session_end') > 0 AS ended,
    arg_max_null(
        CASE WHEN step_type = 'session_end' THEN coalesce(
            metadata ->> '$.outcome', CASE WHEN content_is_json THEN content ->> '$.outcome' END, content
        ) END,
        CASE WHEN step_type = 'session_end' THEN step_number END
    ) AS outcome,
    arg_max(hash, step_number) AS head_hash
FROM steps
GROUP BY session_id;

-- Agents reuse call ids, so calls are matched in turn within a session and an id (or a tool's name,
-- if there is no id).
CREATE VIEW tool_calls AS
WITH keyed AS (
    SELECT
        session_id, step_number, agent_id, step_type, tool_call_id, input, content, output, error, created_at,
        audit_id, coalesce(name, metadata ->> '$.tool') AS tool
    FROM steps
    WHERE step_type IN ('tool_call', 'tool_result')
), marked AS (
    SELECT *, step_type = 'tool_call' AS is_call, coalesce('id ' || tool_call_id, 'name ' || tool, '') AS pairing
    FROM keyed
), balanced AS (
    SELECT *, sum(CASE WHEN is_call THEN 1 ELSE -1 END) OVER pair AS balance,
        count(*) FILTER (is_call) OVER pair AS calls_so_far
    FROM marked
    WINDOW pair AS (PARTITION BY session_id, pairing ORDER BY step_number)
), numbered AS (
    -- A result answers the oldest open call. One that comes when none is open answers nothing.
    SELECT *, CASE WHEN is_call THEN calls_so_far
        ELSE calls_so_far - (balance - least(0, min(balance) OVER pair)) END AS turn
    FROM balanced
    WINDOW pair AS (PARTITION BY session_id, pairing ORDER BY step_number)
), answers AS (
    SELECT * FROM numbered WHERE NOT is_call
    QUALIFY row_number() OVER (PARTITION BY session_id, pairing, turn ORDER BY step_number) = 1
)
SELECT
    c.session_id, c.agent_id, c.step_number, c.tool, c.tool_call_id, c.input AS arguments, c.content,
    c.created_at, c.audit_id,
    r.step_number IS NOT NULL AS answered,
    r.step_number AS result_step_number,
    r.content AS result,
    r.output AS result_output,
    r.error,
    (epoch_us(r.created_at) - epoch_us(c.created_at)) / 1e3 AS duration_ms
FROM numbered c
LEFT JOIN answers r USING (session_id, pairing, turn)
WHERE c.is_call;

CREATE VIEW rejected AS
SELECT
    kind, reason, nullif(session_id, '') AS session_id, step_id, received_at, body,
    partition, source_offset, entry_index, hash
FROM entries
WHERE kind IN ('rejected', 'conflict');
