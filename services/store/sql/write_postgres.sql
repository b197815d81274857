-- One batch in one statement, so a store that stalls never holds a lock.
-- $1 to $6 are JSON arrays of rows, as db/batch.rs lays them out. A row ends with its place in the bytes of $7.
-- A run's other rows are written only if its own row was, and so under that row's lock.
WITH created AS (
    INSERT INTO runs (id, version, state, waiting, wake_at, tenant, agent, session_id, session_turn, previous_id,
                      request_id, owner, session_owner, data)
    SELECT r->>0, 1, (r->2)::bigint, (r->3)::boolean, (r->>4)::bigint, r->>5, r->>6, r->>7, (r->8)::bigint, r->>9, r->>10,
           r->>11, r->>12, substr($7, (r->-2)::int, (r->-1)::int)
    FROM jsonb_array_elements($1::jsonb) r
    WHERE (r->1)::bigint = 1
    ON CONFLICT DO NOTHING
    RETURNING id
), advanced AS (
    UPDATE runs
    SET version = version + 1, state = (r->2)::bigint, waiting = (r->3)::boolean, wake_at = (r->>4)::bigint,
        data = substr($7, (r->-2)::int, (r->-1)::int)
    FROM jsonb_array_elements($1::jsonb) r
    WHERE (r->1)::bigint > 1 AND id = r->>0 AND version + 1 = (r->1)::bigint
    RETURNING id
), won AS (
    SELECT id FROM created UNION ALL SELECT id FROM advanced
), saved_tasks AS (
    INSERT INTO tasks (run_id, number, stage, epoch, queue, deadline, since, data)
    SELECT r->>0, (r->1)::bigint, (r->2)::bigint, (r->3)::bigint, r->>4, {now} + (r->>5)::bigint, {now},
           substr($7, (r->-2)::int, (r->-1)::int)
    FROM jsonb_array_elements($2::jsonb) r
    -- IS TRUE keeps this a hashed lookup; as a join it would scan `won` for each row.
    WHERE (r->>0 IN (SELECT id FROM won)) IS TRUE
    ON CONFLICT (run_id, number) DO UPDATE
    SET stage = excluded.stage, epoch = excluded.epoch, queue = excluded.queue,
        deadline = coalesce(excluded.deadline, tasks.deadline), data = excluded.data,
        since = CASE WHEN excluded.stage = tasks.stage THEN tasks.since ELSE excluded.since END
), removed_tasks AS (
    DELETE FROM tasks
    USING jsonb_array_elements($3::jsonb) r
    WHERE run_id = r->>0 AND number = (r->1)::bigint AND (r->>0 IN (SELECT id FROM won)) IS TRUE
), logged AS (
    INSERT INTO log (run_id, conversation, position, last_event, data)
    SELECT r->>0, r->>1, (r->2)::bigint, (r->3)::bigint, substr($7, (r->-2)::int, (r->-1)::int)
    FROM jsonb_array_elements($4::jsonb) r
    WHERE (r->>0 IN (SELECT id FROM won)) IS TRUE
)
{rest}
SELECT r->>0 FROM jsonb_array_elements($1::jsonb) r WHERE r->>0 NOT IN (SELECT id FROM won)
