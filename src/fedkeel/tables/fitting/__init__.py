"""From an agreed design to the pooled estimates and their errors."""
