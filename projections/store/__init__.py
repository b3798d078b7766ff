"""Segments and their manifests. Nothing outside this package knows where they lie."""
