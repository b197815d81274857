-- What model calls have used. Nothing is ever deleted here, and costs are in billionths of a dollar.
-- `shard` is 0, except that it keeps apart the rows of users who have been deleted.
CREATE TABLE usage (
  tenant    text NOT NULL,
  day       text NOT NULL, -- 2027-01-31, in UTC
  principal text NOT NULL,
  end_user  text NOT NULL, -- empty for none
  agent     text NOT NULL,
  model     text NOT NULL,
  shard     integer NOT NULL,
  input_tokens         integer NOT NULL,
  output_tokens        integer NOT NULL,
  cached_tokens        integer NOT NULL,
  reasoning_tokens     integer NOT NULL,
  nano_usd             integer NOT NULL,
  model_calls          integer NOT NULL,
  estimated_calls      integer NOT NULL,
  calls_without_tokens integer NOT NULL,
  calls_without_cost   integer NOT NULL,
  charged_tokens       integer NOT NULL, -- what caps count: as above, with estimates for what is unknown
  charged_nano_usd     integer NOT NULL,
  PRIMARY KEY (tenant, day, principal, end_user, agent, model, shard)
) STRICT, WITHOUT ROWID;
CREATE INDEX usage_by_user ON usage (tenant, principal, end_user, day);

-- The same for whole tenants, so that checking a cap reads few rows however many users there are.
CREATE TABLE tenant_usage (
  tenant           text NOT NULL,
  day              text NOT NULL,
  shard            integer NOT NULL,
  charged_tokens   integer NOT NULL,
  charged_nano_usd integer NOT NULL,
  PRIMARY KEY (tenant, day, shard)
) STRICT, WITHOUT ROWID;

-- Runs from before these tables, until db/upgrade.rs has added what they used.
CREATE TABLE unbooked_runs (
  id       text PRIMARY KEY,
  taken_by text
) STRICT;
INSERT INTO unbooked_runs (id) SELECT id FROM runs;
