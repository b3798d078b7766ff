"""Finding steps by their words or their meaning."""
