"""What can be said about a method on a problem: its stability, and how it compares."""
