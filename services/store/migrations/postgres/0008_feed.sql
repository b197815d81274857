-- The feed of all runs. Stores commit side by side, so a number that one drew first can become visible last, and a
-- reader would pass it by. So changes wait in `new_run_changes`, and get their positions under the lock of `feed_end`.
CREATE TABLE new_run_changes (
  id     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  run_id text COLLATE "C" NOT NULL,
  tenant text COLLATE "C" NOT NULL,
  owner  text COLLATE "C" NOT NULL,
  kind   bigint NOT NULL, -- RunChangeKind
  event  bigint NOT NULL,
  at     bigint NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000);

CREATE TABLE run_changes (
  position bigint PRIMARY KEY,
  run_id   text COLLATE "C" NOT NULL,
  tenant   text COLLATE "C" NOT NULL,
  owner    text COLLATE "C" NOT NULL,
  kind     bigint NOT NULL,
  event    bigint NOT NULL,
  at       bigint NOT NULL
);

CREATE TABLE feed_end (
  id       bigint PRIMARY KEY,
  position bigint NOT NULL
) WITH (fillfactor = 10);
INSERT INTO feed_end VALUES (1, 0);
