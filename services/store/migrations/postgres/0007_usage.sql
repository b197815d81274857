-- What model calls have used. Nothing is ever deleted here, and costs are in billionths of a dollar.
-- Each store adds to rows of its own `shard`, so that stores do not wait for each other's commits.
CREATE TABLE usage (
  tenant    text COLLATE "C" NOT NULL,
  day       text COLLATE "C" NOT NULL, -- 2027-01-31, in UTC
  principal text COLLATE "C" NOT NULL,
  end_user  text COLLATE "C" NOT NULL, -- empty for none
  agent     text COLLATE "C" NOT NULL,
  model     text COLLATE "C" NOT NULL,
  shard     bigint NOT NULL,
  input_tokens         bigint NOT NULL,
  output_tokens        bigint NOT NULL,
  cached_tokens        bigint NOT NULL,
  reasoning_tokens     bigint NOT NULL,
  nano_usd             bigint NOT NULL,
  model_calls          bigint NOT NULL,
  estimated_calls      bigint NOT NULL,
  calls_without_tokens bigint NOT NULL,
  calls_without_cost   bigint NOT NULL,
  charged_tokens       bigint NOT NULL, -- what caps count: as above, with estimates for what is unknown
  charged_nano_usd     bigint NOT NULL,
  PRIMARY KEY (tenant, day, principal, end_user, agent, model, shard)
) WITH (fillfactor = 70);
CREATE INDEX usage_by_user ON usage (tenant, principal, end_user, day);

-- The same for whole tenants, so that checking a cap reads few rows however many users there are.
CREATE TABLE tenant_usage (
  tenant           text COLLATE "C" NOT NULL,
  day              text COLLATE "C" NOT NULL,
  shard            bigint NOT NULL,
  charged_tokens   bigint NOT NULL,
  charged_nano_usd bigint NOT NULL,
  PRIMARY KEY (tenant, day, shard)
) WITH (fillfactor = 70);

-- Runs from before these tables, until db/upgrade.rs has added what they used.
CREATE TABLE unbooked_runs (
  id       text COLLATE "C" PRIMARY KEY,
  taken_by text COLLATE "C"
);
INSERT INTO unbooked_runs (id) SELECT id FROM runs;
