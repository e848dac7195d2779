"""The analyses that are built on a fit, one in each file."""
