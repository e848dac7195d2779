"""From each site's table to the analysis of the pooled rows."""
