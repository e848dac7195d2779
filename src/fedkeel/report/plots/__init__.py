"""One matplotlib figure for each plot."""
