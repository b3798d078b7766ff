"""Findings on their way to a webhook."""
