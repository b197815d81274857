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
    INSERT INTO deliveries (run_id, id, destination, due_at, user_key, data)
    SELECT run_id, id, destination, {now}, user_key, data
    FROM {deliveries} given
    WHERE (run_id IN (SELECT id FROM won)) IS TRUE
)
