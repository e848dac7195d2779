"""The one driver: rounds, history, stopping and checkpoints."""
