-- Replaced each time the catalog is published.
CREATE MACRO files_in(folder) AS [folder || 'empty.parquet'];
CREATE MACRO written_in() AS '';

-- A view's relative paths start at the client's working directory, not at the database. But DuckDB's
-- default temp_directory is the database's path plus ".tmp", which finds the folder after a move.
CREATE MACRO segment_files() AS files_in(
    CASE WHEN suffix(current_setting('temp_directory'), 'catalog.duckdb.tmp')
    THEN regexp_replace("left"(current_setting('temp_directory'), -18), '([*?\[])', '[\1]', 'g')
    ELSE written_in() END
);

CREATE VIEW entries AS SELECT * FROM read_parquet(segment_files(), hive_partitioning = false);
