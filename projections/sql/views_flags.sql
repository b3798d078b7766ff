-- Creating a view plans it, and every query would pay for that. So the view is made over a stand-in,
-- and its rules are then put in as text, which is planned only when `flags` is read.
CREATE MACRO flags_sql() AS $$
SELECT '' AS session_id, 0::BIGINT AS step_number, '' AS flag, '' AS detail, '' AS cause, '' AS remedy,
    '' AS agent_id, '' AS step_type, '' AS stage, NULL::TIMESTAMPTZ AS created_at
$$;

CREATE VIEW flags AS FROM query(flags_sql());

-- Settings set these variables, and so can a stock client: SET VARIABLE loop_steps = 6.
CREATE MACRO flag_limit(name) AS coalesce(getvariable(name), CASE name
    WHEN 'loop_steps' THEN 4 WHEN 'tool_calls' THEN 10 WHEN 'similarity' THEN 0.8 WHEN 'shallow_chars' THEN 20
    WHEN 'duration_factor' THEN 10 WHEN 'min_duration_s' THEN 1 WHEN 'low_confidence' THEN 0.7 WHEN 'idle_s' THEN 300
END::DOUBLE);

CREATE OR REPLACE MACRO flags_sql() AS $$
WITH checked AS NOT MATERIALIZED (
    FROM query_table(coalesce(getvariable('checked_steps'), 'steps'))
), borderline AS (
    FROM query('SELECT session_id, step_number FROM steps WHERE ' || coalesce(getvariable('borderline'), 'false'))
), outline AS MATERIALIZED (
    SELECT
        session_id, step_number, agent_id, step_type, stage, created_at, attested_by, intact, erased,
        hash(hash) AS own_link, if(prev_hash IS NULL, NULL, hash(prev_hash)) AS back_link,
        step_type = 'tool_call' AS is_call,
        CASE WHEN step_type = 'observation' THEN metadata ->> '$.role' END AS role,
        CASE WHEN step_type IN ('tool_call', 'tool_result') THEN coalesce(name, metadata ->> '$.tool') END AS tool,
        coalesce('id ' || tool_call_id, 'name ' || tool, '') AS pairing,
        CASE WHEN step_type IN ('tool_call', 'tool_result') THEN input END AS arguments,
        coalesce(
            (json_type(reasoning) IN ('VARCHAR', 'ARRAY') AND reasoning::VARCHAR NOT IN ('""', '[]'))
            OR len(list_filter(
                list_zip(json_keys(reasoning), reasoning ->> '$.*'),
                lambda item: item[1] NOT IN ('decision', 'confidence') AND item[2] NOT IN ('', '[]', '{}')
            )) > 0, false
        ) AS gives_reasons
    FROM checked
), pairs AS MATERIALIZED (
    FROM paired_steps(coalesce(getvariable('checked_steps'), 'steps'))
),

walked AS MATERIALIZED (
    SELECT
        session_id, step_number, step_type, is_call, tool, attested_by, intact, role IS NOT DISTINCT FROM 'user' AS from_user,
        partner IS NOT NULL AS paired,
        -- The recorder's own steps, and a system's messages, are not the agent's doing.
        step_type IN ('tool_start', 'model_call', 'fork') OR coalesce(role IN ('system', 'developer'), false) AS aside,
        lag(if(aside, NULL, step_type) IGNORE NULLS) OVER turn AS previous_type,
        lag(step_number, 1, 0) OVER turn AS previous_number,
        back_link IS NOT DISTINCT FROM lag(own_link) OVER turn AS linked,
        epoch_us(created_at) - epoch_us(lag(created_at) OVER turn) AS pause_us,
        count(*) FILTER (step_type IN ('observation', 'tool_result')) OVER turn AS observations,
        bool_or(gives_reasons OR step_type IN ('reasoning', 'planning', 'hypothesis', 'evaluation', 'model_result'))
            OVER turn AS reasoned
    FROM outline LEFT JOIN pairs USING (session_id, step_number)
    WINDOW turn AS (PARTITION BY session_id ORDER BY step_number ROWS UNBOUNDED PRECEDING)
), whole AS MATERIALIZED (
    SELECT
        session_id,
        bool_or(step_type = 'escalation') AS escalated,
        bool_or(step_type = 'session_end') AS ended,
        epoch(now()) - epoch(max(created_at)) >= flag_limit('idle_s') AS idle
    FROM outline GROUP BY session_id
), runs AS MATERIALIZED (
    SELECT *, max(CASE WHEN step_type IS DISTINCT FROM previous_type THEN step_number END)
        OVER (PARTITION BY session_id ORDER BY step_number ROWS UNBOUNDED PRECEDING) AS run_start
    FROM (SELECT session_id, step_number, step_type, previous_type, paired FROM walked WHERE NOT aside)
), loops AS (
    SELECT session_id, run_start FROM runs WHERE step_type <> 'model_result' GROUP BY session_id, run_start
    HAVING count(*) >= flag_limit('loop_steps') AND NOT bool_and(paired)
),

thoughts AS MATERIALIZED (
    SELECT
        session_id, step_number,
        -- Trimming is slow, and changes no verdict on a long text.
        if(strlen(content) > 200 + 4 * flag_limit('shallow_chars'), length(content),
            length(trim(coalesce(content, ''), E' \t\r\n'))) AS chars,
        -- Chinese has no spaces, so each of its characters counts as a word.
        lower(
            if(strlen(content) = length(content), content, regexp_replace(content, '(\p{Han})[，。、！？]?', ' \1 ', 'g')) || ' '
        ).replace(E'\n', ' ').replace('. ', ' ').replace(',', '').replace('!', '').replace('?', '') AS plain
    FROM checked
    WHERE step_type = 'reasoning' AND NOT coalesce(contains(metadata, '"redacted":true')
        AND contains(metadata, '"thinking":true') AND NOT contains(coalesce(content, ''), '[redacted]'), false)
), sketches AS MATERIALIZED (
    -- A bit for each word: comparing these rules out nearly every pair before their words are compared.
    SELECT session_id, step_number, digest, sketch, row_number() OVER (PARTITION BY session_id ORDER BY step_number) AS nth
    FROM (
        SELECT session_id, step_number, hash(plain) AS digest,
            list_bit_or(list_transform(string_split(plain, ' '), lambda word: 1::HUGEINT << (hash(word) % 126)::HUGEINT)) AS sketch
        FROM thoughts WHERE chars > 0
    )
), alike AS MATERIALIZED (
    SELECT session_id, a.step_number, b.step_number AS earlier
    FROM (SELECT *, nth - unnest([1, 2, 3, 4, 5]) AS other FROM sketches) a
    JOIN (SELECT *, nth AS other FROM sketches) b USING (session_id, other)
    WHERE bit_count(a.sketch & b.sketch) >= (flag_limit('similarity') - 0.15) * bit_count(a.sketch | b.sketch)
), compared AS MATERIALIZED (
    SELECT alike.*,
        list_filter(string_split(a.plain, ' '), lambda word: word <> '') AS these,
        list_filter(string_split(b.plain, ' '), lambda word: word <> '') AS those
    FROM alike JOIN thoughts a USING (session_id, step_number)
    JOIN thoughts b ON b.session_id = alike.session_id AND b.step_number = earlier
), repeats AS (
    -- The same text anywhere earlier, or nearly the same words in one of the five thoughts before.
    SELECT session_id, step_number, min(step_number) OVER (PARTITION BY session_id, digest) AS earlier
    FROM sketches QUALIFY earlier < step_number
    UNION ALL
    SELECT session_id, step_number, earlier FROM compared
    WHERE len(list_intersect(these, those)) / greatest(list_unique(these || those), 1) >= flag_limit('similarity')
),

-- Measured against all of the agent's sessions, not only those being checked.
spans AS MATERIALIZED (
    SELECT session_id, arg_min(agent_id, step_number) AS agent_id, bool_or(step_type = 'human_decision') AS waited,
        min(step_number) FILTER (step_type = 'session_end') AS end_number,
        epoch_us(coalesce(arg_min(created_at, step_number) FILTER (step_type = 'session_end'), max(created_at)))
            - epoch_us(min(created_at)) AS span_us
    FROM steps GROUP BY session_id HAVING count(*) > 1
), waits AS (
    SELECT session_id, sum(pause_us) AS wait_us
    FROM (
        SELECT session_id, step_type, step_number > end_number AS late,
            epoch_us(created_at) - epoch_us(lag(created_at) OVER (PARTITION BY session_id ORDER BY step_number)) AS pause_us
        FROM steps JOIN (FROM spans WHERE waited) USING (session_id)
    )
    WHERE step_type = 'human_decision' AND late IS NOT true AND pause_us > 0 GROUP BY session_id
), durations AS (
    SELECT session_id, end_number, duration_s, count(*) OVER agent AS compared,
        -- Sessions that are still running would make the usual look short.
        if(count(end_number) OVER agent >= 3, median(duration_s) FILTER (end_number IS NOT NULL) OVER agent,
            median(duration_s) OVER agent) AS usual_s
    FROM (SELECT *, (span_us - coalesce(wait_us, 0)) / 1e6 AS duration_s FROM spans LEFT JOIN waits USING (session_id))
    WINDOW agent AS (PARTITION BY agent_id)
),

-- Calls with one key that were made together form a burst, and a result may answer any of them.
bursts AS MATERIALIZED (
    SELECT *, count(*) FILTER (opens) OVER (PARTITION BY session_id, pairing ORDER BY step_number) AS burst
    FROM (
        SELECT session_id, step_number, pairing, is_call, tool,
            -- 5.0 is 5, outside a string.
            regexp_replace(json(arguments), '("(?:[^"\\]|\\.)*")|\.0+\b', '\1', 'g')::JSON AS arguments,
            is_call AND NOT lag(is_call, 1, false) OVER (PARTITION BY session_id, pairing ORDER BY step_number) AS opens
        FROM outline
        WHERE step_type IN ('tool_call', 'tool_result')
            AND session_id IN (SELECT session_id FROM outline WHERE NOT is_call AND arguments IS NOT NULL)
    )
), spelled AS MATERIALIZED (
    -- The order of keys means nothing, so a digest is of the sorted pieces: a key with its value or its flat list.
    SELECT *, hash(list_sort(regexp_extract_all(arguments,
        '(?:"(?:[^"\\]|\\.)*":)?(?:\[(?:"(?:[^"\\]|\\.)*"|[^\[\]{}"])*\]|"(?:[^"\\]|\\.)*"|[^,\[\]{}"]+)'
    ))) AS digest
    FROM bursts WHERE arguments IS NOT NULL
), ran_otherwise AS (
    SELECT session_id, ran.step_number, ran.tool, ran.arguments, partner, own.arguments AS asked
    FROM (FROM spelled ANTI JOIN (FROM spelled WHERE is_call) USING (session_id, pairing, burst, arguments)) ran
    LEFT JOIN (
        SELECT session_id, pairing, burst, digest, min(arguments) AS arguments FROM spelled WHERE is_call GROUP BY ALL
    ) twin USING (session_id, pairing, burst, digest)
    JOIN pairs USING (session_id, step_number)
    JOIN (SELECT session_id, step_number AS partner, digest, arguments FROM spelled) own USING (session_id, partner)
    -- json_contains also sees which object a piece is in, but takes quadratic time.
    WHERE NOT list_bool_or(list_transform(
        [twin.arguments, if(own.digest = ran.digest, own.arguments, NULL)],
        lambda other: CASE WHEN other IS NULL THEN false WHEN strlen(other) > 2048 THEN true
            ELSE json_contains(ran.arguments, other) AND json_contains(other, ran.arguments) END
    ))
),

found (session_id, step_number, flag, detail) AS (
    SELECT session_id, list_sort(list(step_number))[flag_limit('loop_steps')::BIGINT], 'LOOP_DETECTED',
        concat(count(*), ' ', any_value(step_type), ' steps in a row, from step ', run_start)
    FROM runs SEMI JOIN loops USING (session_id, run_start) GROUP BY session_id, run_start
    UNION ALL
    SELECT session_id, step_number, 'CIRCULAR_REASONING', concat('nearly the words of step ', min(earlier))
    FROM repeats GROUP BY session_id, step_number
    UNION ALL
    SELECT session_id, list_sort(list(step_number))[flag_limit('tool_calls')::BIGINT], 'EXCESSIVE_TOOL_CALLS',
        concat(count(*), ' calls with no observation between them, from step ', min(step_number))
    FROM walked WHERE is_call GROUP BY session_id, observations
    HAVING count(*) >= flag_limit('tool_calls') AND NOT bool_and(paired)
    UNION ALL
    SELECT session_id, step_number, 'TOOL_WITHOUT_OBSERVATION',
        concat(coalesce(tool, 'the call'), ' had no answer when the session ', if(ended, 'ended', 'went idle'))
    FROM walked JOIN whole USING (session_id) WHERE is_call AND NOT paired AND (ended OR idle)
    UNION ALL
    SELECT session_id, step_number, 'MISSING_OBSERVATION', 'concluded straight after a call, without its result'
    FROM walked WHERE step_type = 'conclusion' AND previous_type = 'tool_call'
    UNION ALL
    SELECT session_id, step_number, 'NO_REASONING_BEFORE_CONCLUSION', 'no step so far gives a reason'
    FROM walked WHERE step_type = 'conclusion' AND NOT coalesce(reasoned, false)
    UNION ALL
    SELECT session_id, step_number, 'SHALLOW_REASONING', concat(chars, ' characters of reasoning')
    FROM thoughts JOIN outline USING (session_id, step_number)
    WHERE chars < flag_limit('shallow_chars') AND NOT gives_reasons
    UNION ALL
    SELECT session_id,
        arg_max(step_number, (step_type <> 'human_decision' AND NOT from_user, pause_us, -step_number)),
        'ABNORMAL_DURATION',
        concat('took ', round(duration_s, 1), ' s, where ', round(usual_s, 3), ' s is usual; the longest pause ends here')
    FROM (
        SELECT *, greatest(usual_s * flag_limit('duration_factor'), flag_limit('min_duration_s')) AS limit_s FROM durations
    ) JOIN walked USING (session_id)
    WHERE compared >= 3 AND usual_s > 0 AND duration_s >= limit_s
        AND pause_us IS NOT NULL AND (step_number > end_number) IS NOT true
    GROUP BY session_id, duration_s, usual_s, limit_s
    -- Waiting for a person is not the agent's doing.
    HAVING duration_s - coalesce(sum(pause_us) FILTER (from_user), 0) / 1e6 >= limit_s
    UNION ALL
    SELECT session_id, step_number, 'MISSING_ESCALATION',
        concat(if(unsure, 'confidence ' || said, concat('step ', borderline_at, ' is borderline')), ', and no escalation')
    FROM (
        SELECT session_id, step_number,
            coalesce(confidence, metadata ->> '$.confidence', if(content_is_json, content, NULL) ->> '$.confidence') AS said,
            try_cast(rtrim(said, '% ') AS DOUBLE) AS number,
            if(number > 1 OR contains(said, '%'), number / 100, number) < flag_limit('low_confidence')
            OR regexp_full_match(said, '(?i)\s*((very[ _-]?)?low|uncertain|unsure|none)\s*') AS unsure
        FROM checked WHERE step_type = 'conclusion'
    )
    JOIN whole USING (session_id)
    LEFT JOIN (SELECT session_id, min(step_number) AS borderline_at FROM borderline GROUP BY ALL) USING (session_id)
    WHERE NOT escalated AND (unsure OR borderline_at <= step_number)
    UNION ALL
    SELECT session_id, step_number, 'ARGUMENTS_CHANGED', concat(
        'step ', partner, ' asked for ', "left"(asked, 200),
        ', and ', coalesce(tool, 'the tool'), ' ran with ', "left"(arguments, 200)
    )
    FROM ran_otherwise
    UNION ALL
    -- The recorder and the mapping of traces have compared the two already, and put both in one step.
    SELECT session_id, step_number, 'ARGUMENTS_CHANGED', concat(
        'asked for ', "left"(coalesce(metadata ->> '$.requested_input', metadata ->> '$.asked'), 200),
        ', and ', coalesce(name, 'the tool'), ' ran with ', "left"(input, 200)
    )
    FROM checked
    WHERE step_type IN ('tool_call', 'tool_start') AND (
        (contains(metadata, '"requested_input"') AND (metadata ->> '$.requested_input') IS NOT NULL)
        OR (contains(metadata, '"arguments_changed"') AND (metadata ->> '$.arguments_changed') <> '[]')
    )
    UNION ALL
    SELECT session_id, step_number, 'UNATTRIBUTED_APPROVAL',
        coalesce('written by ' || attested_by || ', not as an approver', 'nothing attests to who decided')
    FROM walked WHERE step_type = 'human_decision' AND NOT coalesce(starts_with(attested_by, 'approver:'), false)
    UNION ALL
    SELECT session_id, step_number, 'OUTCOME_REWRITTEN', concat(
        '"', "left"(earlier, 80), '" became "', "left"(outcome, 80), '", ', coalesce('written by ' || attested_by, 'unattested')
    )
    FROM (
        SELECT session_id, step_number, attested_by, outcome_of(metadata, content, content_is_json) AS outcome,
            lag(outcome) OVER (PARTITION BY session_id ORDER BY step_number) AS earlier
        FROM checked WHERE step_type = 'session_end'
    )
    WHERE earlier IS NOT NULL AND earlier IS DISTINCT FROM outcome
    UNION ALL
    SELECT session_id, min(step_number), 'CHAIN_BROKEN',
        arg_min(if(intact, 'it does not follow the step before it', 'its content was altered'), step_number)
    FROM walked WHERE NOT intact OR previous_number <> step_number - 1 OR NOT linked
    GROUP BY session_id
)
SELECT session_id, step_number, flag, detail, cause, remedy, agent_id, step_type, stage, created_at
FROM found JOIN query(flag_advice_sql()) USING (flag) JOIN outline USING (session_id, step_number)
-- These rules find that something is lacking or repeated, which an erased step would only seem to be.
WHERE flag NOT IN ('LOOP_DETECTED', 'TOOL_WITHOUT_OBSERVATION', 'MISSING_OBSERVATION', 'NO_REASONING_BEFORE_CONCLUSION',
    'MISSING_ESCALATION', 'ABNORMAL_DURATION') OR session_id NOT IN (SELECT session_id FROM outline WHERE erased)
$$;
