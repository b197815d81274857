-- StoredLimits, in one row: the processes' shares of providers' rate limits, and the models that are paused.
CREATE TABLE provider_limits (
    id      bigint PRIMARY KEY,
    version bigint NOT NULL,
    data    bytea NOT NULL
) WITH (fillfactor = 10);
INSERT INTO provider_limits VALUES (1, 0, '');
