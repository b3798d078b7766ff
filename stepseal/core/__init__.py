"""The record format and its checks. Nothing here does I/O."""
