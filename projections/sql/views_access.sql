-- Within a partition, arrival order holds even if its clock went back.
CREATE MACRO asserting_steps() AS TABLE
SELECT subject_id, facts, classification, session_id, step_id, audit_id, received_at, partition, entry_index,
    max(received_at) OVER (PARTITION BY subject_id, partition ORDER BY entry_index) AS arrived_at
FROM steps
WHERE subject_id IS NOT NULL AND facts IS NOT NULL;

-- The latest value of each fact. Where that was erased there is none: the erased step names the one before it.
CREATE VIEW subject_facts AS
WITH latest AS (
    -- Not json_each, which would carry all of a step's facts along with each.
    FROM (
        SELECT * EXCLUDE (facts), unnest(json_keys(facts)) AS key, unnest(facts -> '$.*') AS value,
            generate_subscripts(json_keys(facts), 1) - 1 AS place
        FROM asserting_steps()
    )
    QUALIFY row_number() OVER (PARTITION BY subject_id, key ORDER BY arrived_at DESC, partition DESC, entry_index DESC) = 1
), outdated AS (
    SELECT unnest((metadata -> '$.outdates')::BIGINT[][]) AS fact FROM steps WHERE erased
)
SELECT subject_id, key, value, classification, session_id, step_id, audit_id, received_at
FROM latest ANTI JOIN outdated ON fact[1] = partition AND fact[2] = entry_index AND fact[3] = place;

-- Anyone who can publish can add a row here, but can't have it attested.
CREATE VIEW access_log AS
SELECT
    received_at, agent_id AS actor, step_type AS event, name AS action, purpose,
    metadata ->> '$.target' AS target,
    try_cast(metadata -> '$.subjects' AS VARCHAR[]) AS subjects,
    try_cast(metadata -> '$.grants' AS VARCHAR[]) AS grants,
    error AS code, content AS detail, attested_by IS NOT DISTINCT FROM 'stepseal:access' AS attested,
    session_id, step_number
FROM entries
WHERE kind = 'step' AND starts_with(session_id, 'stepseal:access:');
