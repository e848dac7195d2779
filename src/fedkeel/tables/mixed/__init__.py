"""Mixed models. Each site integrates its groups' random effects out, and sends only sums."""
