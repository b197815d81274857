-- Each `data` column holds a message of retinue.mesh.v1; the other columns repeat what queries need.
-- Times are milliseconds since the Unix epoch.

-- StoredRun. A session is the chain of runs that share its id.
CREATE TABLE runs (
    id          text COLLATE "C" PRIMARY KEY,
    version     bigint NOT NULL,
    tenant      text COLLATE "C" NOT NULL,
    agent       text COLLATE "C" NOT NULL,
    state       bigint NOT NULL, -- RunState: 1 queued, 2 running, 3 paused, 4 done
    session_id  text COLLATE "C",
    turn        bigint NOT NULL,
    previous_id text COLLATE "C" REFERENCES runs,
    request_id  text COLLATE "C",
    waiting     boolean NOT NULL,
    wake_at     bigint,
    data        bytea NOT NULL
) WITH (fillfactor = 80);
CREATE INDEX runs_by_tenant ON runs (tenant, id);
CREATE INDEX runs_by_agent ON runs (tenant, agent, id);
CREATE INDEX runs_unfinished ON runs (tenant, state, id, (agent || '')) WHERE state <> 4;
CREATE UNIQUE INDEX runs_by_session ON runs (tenant, session_id, turn) WHERE session_id IS NOT NULL;
CREATE UNIQUE INDEX runs_by_request ON runs (tenant, request_id) WHERE request_id IS NOT NULL;
CREATE INDEX runs_by_previous ON runs (previous_id) WHERE previous_id IS NOT NULL;
CREATE INDEX runs_waiting ON runs (id) WHERE waiting;
CREATE INDEX runs_by_wake ON runs (wake_at) WHERE wake_at IS NOT NULL;

-- StoredTask: the queue. Rows are short-lived, and `deadline` has no index so that a renewal touches none.
CREATE TABLE tasks (
    run_id   text COLLATE "C" NOT NULL,
    number   bigint NOT NULL,
    stage    bigint NOT NULL, -- Stage: 1 runnable, 2 claimed, 3 parked, 4 held back, 5 ended
    epoch    bigint NOT NULL,
    queue    text COLLATE "C" NOT NULL,
    deadline bigint,
    since    bigint NOT NULL, -- when it entered its stage
    data     bytea NOT NULL,
    PRIMARY KEY (run_id, number)
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX tasks_runnable ON tasks (run_id) WHERE stage = 1;
CREATE INDEX tasks_claimed ON tasks (run_id) WHERE stage = 2;

-- Record.
CREATE TABLE log (
    conversation text COLLATE "C" NOT NULL,
    position     bigint NOT NULL,
    run_id       text COLLATE "C" NOT NULL,
    last_event   bigint NOT NULL,
    data         bytea NOT NULL,
    PRIMARY KEY (conversation, position)
);
CREATE INDEX log_by_run ON log (run_id, last_event);

-- StoredApproval.
CREATE TABLE approvals (
    id      text COLLATE "C" PRIMARY KEY,
    run_id  text COLLATE "C" NOT NULL,
    tenant  text COLLATE "C" NOT NULL,
    pending boolean NOT NULL,
    data    bytea NOT NULL
);
CREATE INDEX approvals_by_run ON approvals (run_id, id);
CREATE INDEX approvals_by_tenant ON approvals (tenant, id);
CREATE INDEX approvals_pending ON approvals (tenant, id) WHERE pending;

-- Delivery.
CREATE TABLE deliveries (
    id          text COLLATE "C" PRIMARY KEY,
    run_id      text COLLATE "C" NOT NULL,
    destination bigint NOT NULL, -- Destination: 1 webhook, 2 collector
    due_at      bigint NOT NULL,
    data        bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
CREATE INDEX deliveries_due ON deliveries (destination, due_at);

-- RegisteredAgent.
CREATE TABLE agents (
    tenant text COLLATE "C" NOT NULL,
    name   text COLLATE "C" NOT NULL,
    data   bytea NOT NULL,
    PRIMARY KEY (tenant, name)
);

-- Memory.
CREATE TABLE memories (
    id         text COLLATE "C" PRIMARY KEY,
    tenant     text COLLATE "C" NOT NULL,
    owner      text COLLATE "C" NOT NULL,
    slot       text COLLATE "C" NOT NULL,
    created_at bigint NOT NULL,
    data       bytea NOT NULL
);
CREATE INDEX memories_by_shelf ON memories (tenant, owner, slot, created_at, id);
