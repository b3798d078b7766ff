"""The processes that keep a ledger running, and what they tell a monitor."""
