"""A site's side: it answers the analyst's requests from its own data, within its own limits."""
