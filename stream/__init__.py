"""The log, embedded or on Kafka, and the sequencer that writes it."""
