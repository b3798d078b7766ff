"""Recording an agent from inside its own process: sessions, tool calls and model calls."""
