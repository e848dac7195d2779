"""What a real site's table may release: judged on totals over the sites, and on all that went before."""
