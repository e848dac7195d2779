"""A finished fit: as a value, as text, as data and on disk."""
