"""The HTTP service, its viewer, and the MCP server."""
