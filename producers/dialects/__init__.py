"""Providers' shapes, read into one `model` of a conversation, which `steps` turns into steps. No I/O."""
