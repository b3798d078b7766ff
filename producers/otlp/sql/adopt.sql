-- Copies a staging file of version 0.1.0, attached as `old`. Its outbox did not say since when steps had waited.
BEGIN;
INSERT OR IGNORE INTO spans SELECT * FROM old.spans;
INSERT OR IGNORE INTO traces SELECT *, due = 0, 0 FROM old.traces;
INSERT INTO outbox (writer, since, steps) SELECT writer, strftime('%s', 'now'), steps FROM old.outbox ORDER BY id;
INSERT OR IGNORE INTO memory (writer, kind, name, state) SELECT writer, kind, name, state FROM old.memory ORDER BY id;
COMMIT;
