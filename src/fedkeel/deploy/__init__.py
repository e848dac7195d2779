"""Real sites: the `analyst`'s side, a `site`'s side, the `protocol` between them, and `flower` to carry it.

Only `flower` needs Flower. The rest exchanges bytes through a `Transport`, so its handling of faults is
tested without a network.
"""
