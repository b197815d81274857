-- The rest of write_postgres.sql. Few batches have such rows, and each part of a statement costs time even when idle.
, saved_approvals AS (
    INSERT INTO approvals (run_id, id, tenant, pending, requester, record, data)
    SELECT r->>0, r->>1, r->>2, (r->3)::boolean, r->>4, substr($7, (r->5)::int, (r->6)::int),
           substr($7, (r->-2)::int, (r->-1)::int)
    FROM jsonb_array_elements($5::jsonb) r
    WHERE (r->>0 IN (SELECT id FROM won)) IS TRUE
    ON CONFLICT (id) DO UPDATE SET pending = excluded.pending, record = excluded.record, data = excluded.data
), queued_deliveries AS (
    INSERT INTO deliveries (run_id, id, destination, due_at, data)
    SELECT r->>0, r->>1, (r->2)::bigint, {now}, substr($7, (r->-2)::int, (r->-1)::int)
    FROM jsonb_array_elements($6::jsonb) r
    WHERE (r->>0 IN (SELECT id FROM won)) IS TRUE
)
