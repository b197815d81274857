-- One batch in one script.
-- $1 to $6 are JSON arrays of rows, as db/batch.rs lays them out. A row ends with its place in the bytes of $7.
BEGIN IMMEDIATE;

INSERT INTO runs (id, version, state, waiting, wake_at, tenant, agent, session_id, session_turn, previous_id,
                  request_id, owner, session_owner, data)
SELECT value->>0, value->>1, value->>2, value->>3, value->>4, value->>5, value->>6, value->>7, value->>8, value->>9,
       value->>10, value->>11, value->>12, substr($7, value->>13, value->>14)
FROM jsonb_each($1) WHERE true
-- A version that does not follow the stored one becomes NULL, which fails the batch.
ON CONFLICT (id) DO UPDATE
SET version = CASE WHEN excluded.version = runs.version + 1 THEN excluded.version END,
    state = excluded.state, waiting = excluded.waiting, wake_at = excluded.wake_at, data = excluded.data;

INSERT INTO tasks (run_id, number, stage, epoch, queue, deadline, since, data)
SELECT value->>0, value->>1, value->>2, value->>3, value->>4, {now} + (value->>5), {now},
       substr($7, value->>6, value->>7)
FROM jsonb_each($2) WHERE true
ON CONFLICT (run_id, number) DO UPDATE
SET stage = excluded.stage, epoch = excluded.epoch, queue = excluded.queue,
    deadline = coalesce(excluded.deadline, tasks.deadline), data = excluded.data,
    since = CASE WHEN excluded.stage = tasks.stage THEN tasks.since ELSE excluded.since END;

DELETE FROM tasks WHERE (run_id, number) IN (SELECT value->>0, value->>1 FROM jsonb_each($3));

INSERT INTO log (run_id, conversation, position, last_event, data)
SELECT value->>0, value->>1, value->>2, value->>3, substr($7, value->>4, value->>5) FROM jsonb_each($4);

INSERT INTO approvals (run_id, id, tenant, pending, requester, record, data)
SELECT value->>0, value->>1, value->>2, value->>3, value->>4, substr($7, value->>5, value->>6),
       substr($7, value->>7, value->>8)
FROM jsonb_each($5) WHERE true
ON CONFLICT (id) DO UPDATE SET pending = excluded.pending, record = excluded.record, data = excluded.data;

INSERT INTO deliveries (run_id, id, destination, due_at, data)
SELECT value->>0, value->>1, value->>2, {now}, substr($7, value->>3, value->>4) FROM jsonb_each($6);

COMMIT;
