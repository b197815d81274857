-- One batch in one statement, so a store that stalls never holds a lock.
-- db/batch.rs declares the tables in braces and their columns.
-- A run's other rows are written only if its own row was, and so under that row's lock.
WITH created AS (
    INSERT INTO runs (id, version, state, waiting, wake_at, tenant, agent, session_id, session_turn,
                      previous_id, request_id, owner, session_owner, end_user, created_at, finish_reason, data)
    SELECT id, version, state, waiting, wake_at, tenant, agent, session_id, session_turn,
           previous_id, request_id, owner, session_owner, end_user, created_at, finish_reason, data
    FROM {runs} given
    WHERE version = 1
    ON CONFLICT DO NOTHING
    RETURNING id
), advanced AS (
    UPDATE runs
    SET version = runs.version + 1, state = given.state, waiting = given.waiting,
        wake_at = given.wake_at, finish_reason = given.finish_reason, data = given.data
    FROM {runs} given
    WHERE given.version > 1 AND runs.id = given.id AND runs.version + 1 = given.version
    RETURNING runs.id
), won AS (
    SELECT id FROM created UNION ALL SELECT id FROM advanced
), saved_tasks AS (
    INSERT INTO tasks (run_id, number, stage, epoch, queue, deadline, since, waits_for, data)
    SELECT run_id, number, stage, epoch, queue, {now} + time_allowed, {now}, waits_for, data
    FROM {tasks} given
    -- IS TRUE keeps this a hashed lookup; as a join it would scan `won` for each row.
    WHERE (run_id IN (SELECT id FROM won)) IS TRUE
    ON CONFLICT (run_id, number) DO UPDATE
    SET stage = excluded.stage, epoch = excluded.epoch, queue = excluded.queue, waits_for = excluded.waits_for,
        deadline = coalesce(excluded.deadline, tasks.deadline), data = excluded.data,
        since = CASE WHEN excluded.stage = tasks.stage THEN tasks.since ELSE excluded.since END
), removed_tasks AS (
    DELETE FROM tasks
    USING {removed_tasks} given
    WHERE tasks.run_id = given.run_id AND tasks.number = given.number
      AND (given.run_id IN (SELECT id FROM won)) IS TRUE
), logged AS (
    INSERT INTO log (run_id, conversation, position, last_event, data)
    SELECT run_id, conversation, position, last_event, data
    FROM {records} given
    WHERE (run_id IN (SELECT id FROM won)) IS TRUE
), fed AS (
    INSERT INTO {feed} (run_id, tenant, owner, kind, event, at)
    SELECT run_id, tenant, owner, kind, event, at
    FROM {milestones} given
    WHERE (run_id IN (SELECT id FROM won)) IS TRUE
), booked AS (
    {usage}
), booked_for_tenant AS (
    {tenant_usage}
)
{rest}
SELECT id FROM {runs} given WHERE id NOT IN (SELECT id FROM won)
