"""Reads other tools' files as steps: `source` gives records, `formats` steps, and `load` writes them."""
