-- The feed of all runs. Its last row is never deleted, so no position is given twice.
CREATE TABLE run_changes (
  position integer PRIMARY KEY,
  run_id   text NOT NULL,
  tenant   text NOT NULL,
  owner    text NOT NULL,
  kind     integer NOT NULL, -- RunChangeKind
  event    integer NOT NULL,
  at       integer NOT NULL
) STRICT;
