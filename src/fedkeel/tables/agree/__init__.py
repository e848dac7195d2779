"""What runs at the analyst before a fit: one design from the sites' sums."""
