"""Counts by name in one flat `Counter`, which adds up over sites whatever names each of them has."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

Counts = Counter[Any]
ALL_SITES = "all sites"
"""The label under which the hospitals of a secure sum are counted."""


def joined(parts: Mapping[Any, Mapping[Any, int]]) -> Counts:
    """Each count under the pair of its part's name and its own key."""
    return Counter({(name, key): int(n) for name, part in parts.items() for key, n in part.items() if n})


def parted(counts: Counts) -> defaultdict[Any, Counts]:
    """The inverse of `joined`."""
    parts: defaultdict[Any, Counts] = defaultdict(Counter)
    for (name, key), count in counts.items():
        parts[name][key] = count
    return parts


def summed(counts: Iterable[tuple[Hashable, int]]) -> Counts:
    total: Counts = Counter()
    for key, count in counts:
        total[key] += count
    return total
