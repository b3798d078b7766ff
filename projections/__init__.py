"""Everything that is derived from the log, and can be deleted and made again."""
