"""What `Ledger` delegates to."""
