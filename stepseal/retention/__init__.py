"""Forgetting: what an erasure takes, what holds keep, and every place that content must leave."""
