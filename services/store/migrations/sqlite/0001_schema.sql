-- Each `data` column holds a message of retinue.mesh.v1; the other columns repeat what queries need.
-- Times are milliseconds since the Unix epoch.

-- StoredRun. A session is the chain of runs that share its id.
CREATE TABLE runs (
    id          text PRIMARY KEY,
    version     integer NOT NULL,
    tenant      text NOT NULL,
    agent       text NOT NULL,
    state       integer NOT NULL, -- RunState: 1 queued, 2 running, 3 paused, 4 done
    session_id  text,
    turn        integer NOT NULL,
    previous_id text REFERENCES runs,
    request_id  text,
    waiting     integer NOT NULL,
    wake_at     integer,
    data        blob NOT NULL
) STRICT;
CREATE INDEX runs_by_tenant ON runs (tenant, id);
CREATE INDEX runs_by_agent ON runs (tenant, agent, id);
CREATE INDEX runs_unfinished ON runs (tenant, state, id, agent) WHERE state <> 4;
CREATE UNIQUE INDEX runs_by_session ON runs (tenant, session_id, turn) WHERE session_id IS NOT NULL;
CREATE UNIQUE INDEX runs_by_request ON runs (tenant, request_id) WHERE request_id IS NOT NULL;
CREATE INDEX runs_by_previous ON runs (previous_id) WHERE previous_id IS NOT NULL;
CREATE INDEX runs_waiting ON runs (id) WHERE waiting;
CREATE INDEX runs_by_wake ON runs (wake_at) WHERE wake_at IS NOT NULL;

-- StoredTask: the queue. Rows are short-lived, and `deadline` has no index so that a renewal touches none.
CREATE TABLE tasks (
    run_id   text NOT NULL,
    number   integer NOT NULL,
    stage    integer NOT NULL, -- Stage: 1 runnable, 2 claimed, 3 parked, 4 held back, 5 ended
    epoch    integer NOT NULL,
    queue    text NOT NULL,
    deadline integer,
    since    integer NOT NULL, -- when it entered its stage
    data     blob NOT NULL,
    PRIMARY KEY (run_id, number)
) STRICT, WITHOUT ROWID;
CREATE INDEX tasks_runnable ON tasks (run_id) WHERE stage = 1;
CREATE INDEX tasks_claimed ON tasks (run_id) WHERE stage = 2;

-- Record.
CREATE TABLE log (
    conversation text NOT NULL,
    position     integer NOT NULL,
    run_id       text NOT NULL,
    last_event   integer NOT NULL,
    data         blob NOT NULL,
    PRIMARY KEY (conversation, position)
) STRICT;
CREATE INDEX log_by_run ON log (run_id, last_event);

-- StoredApproval.
CREATE TABLE approvals (
    id      text PRIMARY KEY,
    run_id  text NOT NULL,
    tenant  text NOT NULL,
    pending integer NOT NULL,
    data    blob NOT NULL
) STRICT;
CREATE INDEX approvals_by_run ON approvals (run_id, id);
CREATE INDEX approvals_by_tenant ON approvals (tenant, id);
CREATE INDEX approvals_pending ON approvals (tenant, id) WHERE pending;

-- Delivery.
CREATE TABLE deliveries (
    id          text PRIMARY KEY,
    run_id      text NOT NULL,
    destination integer NOT NULL, -- Destination: 1 webhook, 2 collector
    due_at      integer NOT NULL,
    data        blob NOT NULL
) STRICT;
CREATE INDEX deliveries_due ON deliveries (destination, due_at);

-- RegisteredAgent.
CREATE TABLE agents (
    tenant text NOT NULL,
    name   text NOT NULL,
    data   blob NOT NULL,
    PRIMARY KEY (tenant, name)
) STRICT;

-- Memory.
CREATE TABLE memories (
    id         text PRIMARY KEY,
    tenant     text NOT NULL,
    owner      text NOT NULL,
    slot       text NOT NULL,
    created_at integer NOT NULL,
    data       blob NOT NULL
) STRICT;
CREATE INDEX memories_by_shelf ON memories (tenant, owner, slot, created_at, id);
