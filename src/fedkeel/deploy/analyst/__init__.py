"""The analyst's side: a federation and an engine whose clients are sites on other machines."""
