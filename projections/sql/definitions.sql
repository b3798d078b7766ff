-- Qualified, because a macro in the catalog could stand in for any of these functions.
SELECT view_name, sql FROM system.main.duckdb_views() WHERE NOT internal
UNION ALL
SELECT function_name, macro_definition FROM system.main.duckdb_functions() WHERE NOT internal
UNION ALL
SELECT table_name, sql FROM system.main.duckdb_tables()
ORDER BY ALL
