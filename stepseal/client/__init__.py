"""A ledger reached through HTTP."""
