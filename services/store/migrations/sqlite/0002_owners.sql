-- Format 2: runs, sessions, request ids and memory belong to a principal.
-- Rows of format 1 have NULL in the new columns until db/upgrade.rs has filled them from `data`.

-- As on PostgreSQL, where the new name shuts out stores of format 1.
ALTER TABLE runs RENAME COLUMN turn TO session_turn;

-- The two differ only where format 1 let a principal go on with a session that another began.
ALTER TABLE runs ADD COLUMN owner text;
ALTER TABLE runs ADD COLUMN session_owner text;
DROP INDEX runs_by_session;
DROP INDEX runs_by_request;
CREATE UNIQUE INDEX runs_by_session ON runs (tenant, session_owner, session_id, session_turn)
    WHERE session_id IS NOT NULL;
CREATE UNIQUE INDEX runs_by_request ON runs (tenant, request_id, owner) WHERE request_id IS NOT NULL;
CREATE INDEX runs_by_owner ON runs (tenant, owner, id);
CREATE INDEX runs_by_owner_agent ON runs (tenant, owner, agent, id);
CREATE INDEX runs_unfinished_by_owner ON runs (tenant, owner, state, id) WHERE state <> 4;
CREATE INDEX runs_to_upgrade ON runs (id) WHERE owner IS NULL;

-- A session's first run stands for it in lists.
CREATE INDEX sessions_by_id ON runs (tenant, session_id, owner) WHERE session_id IS NOT NULL AND session_turn = 1;
CREATE INDEX sessions_by_owner ON runs (tenant, owner, session_id) WHERE session_id IS NOT NULL AND session_turn = 1;

-- StoredRun of a deleted run, until its webhooks and its trace have gone out.
CREATE TABLE erased_runs (
    id      text PRIMARY KEY,
    data    blob NOT NULL,
    -- Whether it and its log have been cut down to what the trace needs.
    reduced integer NOT NULL DEFAULT false
) STRICT;

-- `record` is the StoredApproval without its content. It takes the place of `data` when the run is deleted.
ALTER TABLE approvals ADD COLUMN requester text;
ALTER TABLE approvals ADD COLUMN record blob;
CREATE INDEX approvals_by_requester ON approvals (tenant, requester, id);
CREATE INDEX approvals_pending_by_requester ON approvals (tenant, requester, id) WHERE pending;
CREATE INDEX approvals_to_upgrade ON approvals (id) WHERE requester IS NULL;

-- `principal` is empty for the tenant's notes.
ALTER TABLE memories ADD COLUMN principal text;
DROP INDEX memories_by_shelf;
CREATE INDEX memories_by_shelf ON memories (tenant, principal, owner, slot, created_at, id);
CREATE INDEX memories_by_principal ON memories (tenant, principal, id);
CREATE INDEX memories_to_upgrade ON memories (id) WHERE principal IS NULL;

-- The version of a tenant's registered agents, which every change checks and raises.
CREATE TABLE registries (
    tenant  text PRIMARY KEY,
    version integer NOT NULL
) STRICT;
