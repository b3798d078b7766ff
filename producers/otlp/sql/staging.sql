PRAGMA journal_mode = WAL;
PRAGMA secure_delete = ON;

-- Spans that wait for the rest of their trace.
CREATE TABLE IF NOT EXISTS spans (
    writer TEXT, trace_id TEXT, span_id TEXT, span BLOB NOT NULL,
    UNIQUE (writer, trace_id, span_id)
);

-- One row for each trace with waiting spans. Times are seconds since 1970.
CREATE TABLE IF NOT EXISTS traces (
    writer TEXT, trace_id TEXT, start_ns INTEGER NOT NULL, due REAL NOT NULL, deadline REAL NOT NULL,
    rooted INTEGER NOT NULL, since REAL NOT NULL,
    PRIMARY KEY (writer, trace_id)
);
CREATE INDEX IF NOT EXISTS traces_by_due ON traces (due, start_ns);

-- Steps that are mapped but not yet known to be in the ledger. A retry hands over the very same steps.
CREATE TABLE IF NOT EXISTS outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT, writer TEXT NOT NULL, since REAL NOT NULL, steps BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS outbox_by_writer ON outbox (writer, id);

-- Why a writer's steps could not be written when that was last tried.
CREATE TABLE IF NOT EXISTS failures (writer TEXT PRIMARY KEY, reason TEXT NOT NULL);

-- Writers that send messages as log records, which may come a little after their spans.
CREATE TABLE IF NOT EXISTS loggers (writer TEXT PRIMARY KEY);

-- What the mapping remembers of traces and sessions: ids, labels and digests. The newest has the last id.
CREATE TABLE IF NOT EXISTS memory (
    id INTEGER PRIMARY KEY, writer TEXT, kind TEXT, name TEXT, state BLOB NOT NULL,
    UNIQUE (writer, kind, name)
);

CREATE TABLE IF NOT EXISTS held (id INTEGER PRIMARY KEY, bytes INTEGER NOT NULL);
INSERT OR IGNORE INTO held VALUES (0, 0);
CREATE TRIGGER IF NOT EXISTS span_added AFTER INSERT ON spans
BEGIN UPDATE held SET bytes = bytes + length(new.span); END;
CREATE TRIGGER IF NOT EXISTS span_removed AFTER DELETE ON spans
BEGIN UPDATE held SET bytes = bytes - length(old.span); END;
CREATE TRIGGER IF NOT EXISTS steps_added AFTER INSERT ON outbox
BEGIN UPDATE held SET bytes = bytes + length(new.steps); END;
CREATE TRIGGER IF NOT EXISTS steps_removed AFTER DELETE ON outbox
BEGIN UPDATE held SET bytes = bytes - length(old.steps); END;
