-- What runs are listed by. Older rows have NULL until db/upgrade.rs has filled them from `data`.
ALTER TABLE runs ADD COLUMN created_at bigint;
ALTER TABLE runs ADD COLUMN finish_reason bigint; -- FinishReason: 0 none, 1 stop; -1 if the row cannot tell
-- An older store can also end a run after that, and gives it no reason. State 4 is done.
CREATE INDEX runs_to_label ON runs (id) WHERE created_at IS NULL OR (state = 4 AND finish_reason = 0);
-- Nearly all runs end with `stop`, and any other index finds those as quickly.
CREATE INDEX runs_by_finish_reason ON runs (tenant, finish_reason, id) WHERE finish_reason > 1;

-- A run's metadata: a digest of its tenant with each key and value.
CREATE TABLE run_labels (
  label  text COLLATE "C" NOT NULL,
  run_id text COLLATE "C" NOT NULL,
  PRIMARY KEY (label, run_id)
);
CREATE INDEX run_labels_by_run ON run_labels (run_id);
