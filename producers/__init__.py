"""How steps get in."""
