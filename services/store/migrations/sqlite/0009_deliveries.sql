-- A trace has one delivery for as long as its run lasts, which each commit with events makes due again.
-- `stage` is 0 if there are events that no claim has seen, 1 once it is claimed, and 2 while it only waits for more.
ALTER TABLE deliveries ADD COLUMN stage integer NOT NULL DEFAULT 0;
-- Its TraceCursor.
ALTER TABLE deliveries ADD COLUMN sent_event integer NOT NULL DEFAULT 0;
ALTER TABLE deliveries ADD COLUMN shown_event integer NOT NULL DEFAULT 0;
ALTER TABLE deliveries ADD COLUMN failing_since integer;

-- For the metrics of the backlog. Older rows name no webhook.
ALTER TABLE deliveries ADD COLUMN webhook text NOT NULL DEFAULT '';
ALTER TABLE deliveries ADD COLUMN queued_at integer;
UPDATE deliveries SET queued_at = due_at;
