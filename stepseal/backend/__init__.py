"""The open parts of a ledger in a folder or on Kafka, and views of them."""
