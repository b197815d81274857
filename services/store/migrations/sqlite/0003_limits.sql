-- StoredLimits, in one row: the processes' shares of providers' rate limits, and the models that are paused.
CREATE TABLE provider_limits (
    id      integer PRIMARY KEY,
    version integer NOT NULL,
    data    blob NOT NULL
) STRICT;
INSERT INTO provider_limits VALUES (1, 0, x'');
