-- One batch in one script. db/batch.rs declares the tables in braces and their columns.
-- SQLite needs `WHERE true` to tell an upsert's ON from that of a join.
BEGIN IMMEDIATE;

INSERT INTO runs (id, version, state, waiting, wake_at, tenant, agent, session_id, session_turn,
                  previous_id, request_id, owner, session_owner, end_user, created_at, finish_reason, data)
SELECT id, version, state, waiting, wake_at, tenant, agent, session_id, session_turn,
       previous_id, request_id, owner, session_owner, end_user, created_at, finish_reason, data
FROM {runs} WHERE true
-- A version that does not follow the stored one becomes NULL, which fails the batch.
ON CONFLICT (id) DO UPDATE
SET version = CASE WHEN excluded.version = runs.version + 1 THEN excluded.version END,
    state = excluded.state, waiting = excluded.waiting, wake_at = excluded.wake_at,
    finish_reason = excluded.finish_reason, data = excluded.data;

INSERT INTO tasks (run_id, number, stage, epoch, queue, deadline, since, waits_for, data)
SELECT run_id, number, stage, epoch, queue, {now} + time_allowed, {now}, waits_for, data
FROM {tasks} WHERE true
ON CONFLICT (run_id, number) DO UPDATE
SET stage = excluded.stage, epoch = excluded.epoch, queue = excluded.queue, waits_for = excluded.waits_for,
    deadline = coalesce(excluded.deadline, tasks.deadline), data = excluded.data,
    since = CASE WHEN excluded.stage = tasks.stage THEN tasks.since ELSE excluded.since END;

DELETE FROM tasks WHERE (run_id, number) IN (SELECT run_id, number FROM {removed_tasks});

INSERT INTO log (run_id, conversation, position, last_event, data)
SELECT run_id, conversation, position, last_event, data FROM {records};

INSERT INTO {feed} (run_id, tenant, owner, kind, event, at)
SELECT run_id, tenant, owner, kind, event, at FROM {milestones};

{usage};

{tenant_usage};

{rest}
COMMIT;
