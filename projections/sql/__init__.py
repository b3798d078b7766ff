"""SQL over the projection: the views, users' queries, filters and reference tables."""
