-- StoredLimits, in one row: the processes' shares of providers' rate limits, and the models that are paused.
CREATE TABLE provider_limits (
    id      bigint PRIMARY KEY,
    version bigint NOT NULL,
    data    bytea NOT NULL
) WITH (fillfactor = 10);
INSERT INTO provider_limits VALUES (1, 0, '');

-- One row, which each store writes to find out whether the database commits.
CREATE TABLE heartbeat (
    id    bigint PRIMARY KEY,
    beats bigint NOT NULL
) WITH (fillfactor = 10);
INSERT INTO heartbeat VALUES (1, 0);
