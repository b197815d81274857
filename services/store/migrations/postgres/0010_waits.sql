-- The kind and the name of the first outage that a task waits out, for the metric of such tasks.
ALTER TABLE tasks ADD COLUMN waits_for text COLLATE "C";
CREATE INDEX tasks_waiting ON tasks (waits_for) WHERE waits_for IS NOT NULL;
