-- The bytes of a file, once for each owner. The key is the tenant, the principal and the file's id.
CREATE TABLE files (
  key        text PRIMARY KEY,
  media_type text NOT NULL, -- what the bytes show
  size       integer NOT NULL,
  data       blob NOT NULL
) STRICT;

-- What keeps a file: a run, by its id, or an upload. A run keeps it for good once its log names it.
CREATE TABLE file_holds (
  holder     text NOT NULL,
  file       text NOT NULL REFERENCES files,
  name       text NOT NULL,
  media_type text NOT NULL,
  position   integer, -- in the lead's conversation
  expires_at integer,
  user_key   text, -- as in `deliveries`, for as long as it can expire
  for_reviewers integer, -- whether they may download it
  PRIMARY KEY (holder, file)
) STRICT, WITHOUT ROWID;
CREATE INDEX file_holds_by_file ON file_holds (file);
CREATE INDEX file_holds_by_expiry ON file_holds (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX file_holds_by_user ON file_holds (user_key) WHERE user_key IS NOT NULL;

-- The last version that each run has left at a path. A workspace goes by its lead's conversation.
CREATE TABLE workspace_files (
  conversation text NOT NULL,
  path         text NOT NULL,
  position     integer NOT NULL,
  run_id       text NOT NULL,
  file         text REFERENCES files, -- NULL if it was deleted
  executable   integer NOT NULL,
  PRIMARY KEY (conversation, path, position)
) STRICT, WITHOUT ROWID;
CREATE INDEX workspace_files_by_run ON workspace_files (run_id);
CREATE INDEX workspace_files_by_file ON workspace_files (file);

-- Files that have lost a reference, and are deleted if it was their last. There is a row for each loss, so that two
-- at once cannot hide each other.
CREATE TABLE released_files (
  id   integer PRIMARY KEY,
  file text NOT NULL
) STRICT;

CREATE TRIGGER hold_ended AFTER DELETE ON file_holds
BEGIN
  INSERT INTO released_files (file) VALUES (OLD.file);
END;
CREATE TRIGGER version_deleted AFTER DELETE ON workspace_files WHEN OLD.file IS NOT NULL
BEGIN
  INSERT INTO released_files (file) VALUES (OLD.file);
END;
CREATE TRIGGER version_replaced AFTER UPDATE ON workspace_files WHEN OLD.file IS NOT NULL
BEGIN
  INSERT INTO released_files (file) VALUES (OLD.file);
END;

-- When a note was first made, if it has taken the place of older ones. A fork copies it by that.
ALTER TABLE memories ADD COLUMN first_at integer;
