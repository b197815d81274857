-- The rest of write_postgres.sql. Few batches have such rows, and each part of a statement costs
-- time even when idle.
, saved_approvals AS (
    INSERT INTO approvals (run_id, id, tenant, pending, requester, record, data)
    SELECT run_id, id, tenant, pending, requester, record, data
    FROM {approvals} given
    WHERE (run_id IN (SELECT id FROM won)) IS TRUE
    ON CONFLICT (id) DO UPDATE
    SET pending = excluded.pending, record = excluded.record, data = excluded.data
), queued_deliveries AS (
    INSERT INTO deliveries (run_id, id, destination, due_at, queued_at, webhook, user_key, data)
    SELECT run_id, id, destination, {now}, {now}, webhook, user_key, data
    FROM {deliveries} given
    WHERE (run_id IN (SELECT id FROM won)) IS TRUE
    -- Whatever locks several of these rows takes them in this order.
    ORDER BY id COLLATE "C"
    ON CONFLICT (id) DO UPDATE
    SET stage = 0, due_at = CASE WHEN deliveries.stage = 2 THEN excluded.due_at ELSE deliveries.due_at END
    WHERE deliveries.stage <> 0
), held_files AS (
  INSERT INTO file_holds (holder, file, name, media_type, position, for_reviewers)
  SELECT run_id, file, name, media_type, position, for_reviewers FROM {files} given
  WHERE (run_id IN (SELECT id FROM won)) IS TRUE AND EXISTS (SELECT 1 FROM files WHERE key = given.file)
  ON CONFLICT (holder, file) DO UPDATE SET
    position = coalesce(file_holds.position, excluded.position), expires_at = NULL, user_key = NULL,
    for_reviewers = coalesce(excluded.for_reviewers, file_holds.for_reviewers),
    name = excluded.name, media_type = excluded.media_type
), saved_versions AS (
  INSERT INTO workspace_files (conversation, path, position, run_id, file, executable)
  SELECT conversation, path, position, run_id, file, executable FROM {versions} given
  WHERE (run_id IN (SELECT id FROM won)) IS TRUE
  ON CONFLICT (conversation, path, position) DO UPDATE SET file = excluded.file, executable = excluded.executable
), labelled AS (
  INSERT INTO run_labels (label, run_id)
  SELECT label, run_id FROM {labels} given
  WHERE (run_id IN (SELECT id FROM won)) IS TRUE
)
