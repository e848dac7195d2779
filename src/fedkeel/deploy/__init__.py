"""Real sites: the coordinator's side, the site's side, and Flower between them.

Only `deploy.flower` needs Flower. The rest exchanges bytes through a `Transport`, so its handling of
faults is tested without a network.
"""
