-- What stores tell each other where a pooler keeps them from using LISTEN. A row that is missed only costs time.
CREATE UNLOGGED TABLE hints (
  id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  payload text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);
