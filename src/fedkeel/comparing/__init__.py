"""`fk.compare` and its result, which can draw itself and so stands above the reports."""
