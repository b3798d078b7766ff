"""Scratch copies of the ledger."""
