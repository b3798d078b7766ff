PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS vectors (digest TEXT PRIMARY KEY, vector BLOB NOT NULL);
-- How far each partition has been sampled, at which rates.
CREATE TABLE IF NOT EXISTS marks (partition INTEGER, rates TEXT, size INTEGER, root TEXT, PRIMARY KEY (partition, rates));
