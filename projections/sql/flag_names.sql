SELECT flag FROM query(flag_advice_sql())
UNION
SELECT view_name[6:] FROM duckdb_views() WHERE starts_with(view_name, 'rule_')
ORDER BY flag
