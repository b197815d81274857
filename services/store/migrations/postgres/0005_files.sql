-- The bytes of a file, once for each owner. The key is the tenant, the principal and the file's id.
CREATE TABLE files (
  key        text COLLATE "C" PRIMARY KEY,
  media_type text COLLATE "C" NOT NULL, -- what the bytes show
  size       bigint NOT NULL,
  data       bytea NOT NULL
);

-- What keeps a file: a run, by its id, or an upload. A run keeps it for good once its log names it.
CREATE TABLE file_holds (
  holder     text COLLATE "C" NOT NULL,
  file       text COLLATE "C" NOT NULL REFERENCES files,
  name       text COLLATE "C" NOT NULL,
  media_type text COLLATE "C" NOT NULL,
  position   bigint, -- in the lead's conversation
  expires_at bigint,
  user_key   text COLLATE "C", -- as in `deliveries`, for as long as it can expire
  for_reviewers boolean, -- whether they may download it
  PRIMARY KEY (holder, file)
);
CREATE INDEX file_holds_by_file ON file_holds (file);
CREATE INDEX file_holds_by_expiry ON file_holds (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX file_holds_by_user ON file_holds (user_key) WHERE user_key IS NOT NULL;

-- The last version that each run has left at a path. A workspace goes by its lead's conversation.
CREATE TABLE workspace_files (
  conversation text COLLATE "C" NOT NULL,
  path         text COLLATE "C" NOT NULL,
  position     bigint NOT NULL,
  run_id       text COLLATE "C" NOT NULL,
  file         text COLLATE "C" REFERENCES files, -- NULL if it was deleted
  executable   boolean NOT NULL,
  PRIMARY KEY (conversation, path, position)
);
CREATE INDEX workspace_files_by_run ON workspace_files (run_id);
CREATE INDEX workspace_files_by_file ON workspace_files (file);

-- Files that have lost a reference, and are deleted if it was their last. There is a row for each loss, so that two
-- at once cannot hide each other.
CREATE TABLE released_files (
  id   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  file text COLLATE "C" NOT NULL
);

CREATE FUNCTION release_file() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO released_files (file) VALUES (OLD.file);
  RETURN NULL;
END $$;
CREATE TRIGGER hold_ended AFTER DELETE ON file_holds FOR EACH ROW EXECUTE FUNCTION release_file();
CREATE TRIGGER version_gone AFTER DELETE OR UPDATE ON workspace_files FOR EACH ROW WHEN (OLD.file IS NOT NULL)
  EXECUTE FUNCTION release_file();

-- Most large files are compressed already.
ALTER TABLE files ALTER COLUMN data SET STORAGE EXTERNAL;

-- When a note was first made, if it has taken the place of older ones. A fork copies it by that.
ALTER TABLE memories ADD COLUMN first_at bigint;
