"""One file per method: arithmetic on vectors, with no knowledge of engines, files or networks."""
