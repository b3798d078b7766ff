"""Handing steps to a log: embedded, on Kafka, or through a spool."""
