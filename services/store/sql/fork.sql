-- Copies a session, in one transaction. db/forks.rs lists the parameters.
-- The lock keeps a deletion of the source from coming between the statements.
UPDATE runs SET version = version WHERE id = $2;

INSERT INTO runs (id, version, state, waiting, tenant, agent, session_id, session_turn, owner, session_owner,
  end_user, created_at, finish_reason, data)
SELECT $1, 1, {done}, false, tenant, agent, $4, 1, session_owner, session_owner, end_user, $5, 1, $3
FROM runs WHERE id = $2;

INSERT INTO run_labels (label, run_id)
SELECT label, $1 FROM run_labels WHERE run_id = $2;

-- The run is done at once. Kinds 1 and 4 are its start and its end.
INSERT INTO {feed} (run_id, tenant, owner, kind, event, at)
SELECT id, tenant, owner, 1, 1, $5 FROM runs WHERE id = $1;

INSERT INTO {feed} (run_id, tenant, owner, kind, event, at)
SELECT id, tenant, owner, 4, 2, $5 FROM runs WHERE id = $1;

-- The copied records give no events.
INSERT INTO log (conversation, position, run_id, last_event, data)
SELECT $7, position, $1, 0, data FROM log
WHERE conversation = $6 AND position < $8 AND EXISTS (SELECT 1 FROM runs WHERE id = $1);

INSERT INTO log (conversation, position, run_id, last_event, data)
SELECT $1, 1, $1, 1, $10 FROM runs WHERE id = $1
UNION ALL
SELECT $7, $8, $1, 2, $11 FROM runs WHERE id = $1;

INSERT INTO workspace_files (conversation, path, position, run_id, file, executable)
SELECT $7, path, position, $1, file, executable FROM workspace_files WHERE conversation = $6 AND position < $8;

INSERT INTO file_holds (holder, file, name, media_type, position)
SELECT $1, file, min(name), min(media_type), min(position)
FROM runs source CROSS JOIN runs turn CROSS JOIN file_holds
WHERE source.id = $2 AND turn.tenant = source.tenant AND turn.session_owner = source.session_owner
  AND turn.session_id = source.session_id AND holder = turn.id AND position < $8
GROUP BY file;

INSERT INTO memories (id, tenant, principal, owner, slot, created_at, first_at, data)
SELECT $1 || '.' || (1000000000 + row_number() OVER (ORDER BY note.created_at, note.id)), note.tenant, principal,
  'session:' || $4, slot, note.created_at, note.first_at, note.data
FROM runs source CROSS JOIN memories note
WHERE source.id = $2 AND note.tenant = source.tenant AND principal = source.session_owner
  AND note.owner = 'session:' || source.session_id AND coalesce(note.first_at, note.created_at) < $9
