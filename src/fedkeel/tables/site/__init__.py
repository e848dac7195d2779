"""What runs at a site, on its own table."""
