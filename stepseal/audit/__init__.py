"""Checking a ledger, and proving parts of it to others."""
