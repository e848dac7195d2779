"""When two spellings are one level, and in what order levels stand."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from fedkeel.tables.files.cells import TRUTH, level_key, number_label, to_number


def key_of(label: str, exact: bool = False, apart: Collection[str] = ()) -> str:
    """What identifies a level at every site: `3.0` is `3`, `TRUE` is `1`, and ` Male` is `male`.

    Each spelling of a number in `apart` is a level of its own.
    Saved models match their levels, rules and sites by this key, so it cannot change within their format.
    """
    number = TRUTH.get(label.lower(), to_number(label))
    if math.isnan(number) or (label.isdigit() and len(label) > 15):  # a long code would lose digits
        return label if exact else level_key(label)
    return label if number_label(number) in apart else number_label(number)


def told_apart(labels: Iterable[str]) -> frozenset[str]:
    """The numbers that these labels spell in more than one way, as the codes `071` and `0071` spell 71."""
    keys = Counter(key_of(label) for label in set(labels) if not math.isnan(to_number(label)))
    return frozenset(key for key, count in keys.items() if count > 1)


def plain_label(label: str, apart: Collection[str] = ()) -> str:
    """A level's name: `2` for `02` and `2.0`, unless their spelling tells levels apart."""
    return label if math.isnan(to_number(label)) else key_of(label, apart=apart)


def in_order(labels: Sequence[str]) -> list[str]:
    """Levels as pandas would sort them: by value if all are numbers, and otherwise by their characters."""
    has_text = any(math.isnan(to_number(label)) for label in labels)
    return sorted(labels) if has_text else sorted(sorted(labels), key=to_number)


def declared_order(keys: Sequence[str], declared: Collection[Mapping[str, float]]) -> list[str]:
    """The keys in the order that the tables declare. Where that is open or contradictory, their own holds.

    Each table gives a place to the levels that it has: their code, or their position among its categories.
    """
    places = {item for own in declared for item in own.items()}
    pairs = {pair for own in declared for pair in itertools.pairwise(sorted(own, key=own.__getitem__))}
    if len(places) == len({place for _, place in places}) == len(keys):
        return sorted(keys, key=dict(places).__getitem__)
    rank = {key: index for index, key in enumerate(keys)}
    waiting, later = Counter(second for _, second in pairs), defaultdict(list)
    for first, second in pairs:
        later[first].append(second)
    ready, order = [rank[key] for key in keys if not waiting[key]], []
    while ready:
        order.append(key := keys[heapq.heappop(ready)])
        waiting.subtract(later[key])
        for free in (other for other in later[key] if not waiting[other]):
            heapq.heappush(ready, rank[free])
    return order if len(order) == len(keys) else list(keys)
