-- The end user that a run is for. `user` is a reserved word.
ALTER TABLE runs ADD COLUMN end_user text COLLATE "C";
-- An OIDC token is its own user, and only its principal has a colon. db/upgrade.rs does the same for format 1.
UPDATE runs SET end_user = owner WHERE owner LIKE '%:%';
CREATE INDEX runs_by_user ON runs (tenant, end_user, id) WHERE end_user IS NOT NULL;
CREATE INDEX sessions_by_user ON runs (tenant, end_user, session_id, session_owner)
    WHERE end_user IS NOT NULL AND session_id IS NOT NULL;

-- The tenant, principal and user of its run, which may have been deleted.
ALTER TABLE deliveries ADD COLUMN user_key text COLLATE "C";
CREATE INDEX deliveries_by_user ON deliveries (user_key) WHERE user_key IS NOT NULL;
