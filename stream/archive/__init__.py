"""The archive: a ledger's signed runs in a folder or a bucket. docs/archive.md specifies it."""
