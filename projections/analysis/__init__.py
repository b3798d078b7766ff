"""Listings, flags, figures and exports."""
