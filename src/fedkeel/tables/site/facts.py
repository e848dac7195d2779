"""What the sites' rows show of one variable, as counts that add up, and how much of that may leave them."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fedkeel.tables.counts import Counts, joined, parted, summed
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.flow import NOTABLE_SITE
from fedkeel.tables.site.columns import Levels
from fedkeel.tables.site.keys import declared_order, key_of, plain_label

FEW_LEVELS = 20
LEAST_CLASS = 3  # rows, under which a class of the outcome is taken for a slip


@dataclass(frozen=True)
class Facts:
    """A `node` or `site` is the label that it is shown as. Where no unit is named, nodes are counted."""

    nodes: Counts = field(default_factory=Counter)
    numbers: Counts = field(default_factory=Counter)  # node → rows that hold a number
    texts: Counts = field(default_factory=Counter)  # node → rows that hold text
    traits: Counts = field(
        default_factory=Counter
    )  # no levels, mixed, measured, undeclared, identifier (rows), rare
    levels: Counts = field(default_factory=Counter)  # level → rows
    votes: Counts = field(default_factory=Counter)  # spelling of a level
    places: Counts = field(
        default_factory=Counter
    )  # one level, or two neighbours, each with its place in a declared order
    apart: Counts = field(default_factory=Counter)  # number whose spellings are different levels
    values: Counts = field(default_factory=Counter)  # (node, value) → rows, where it has only a few values
    uncoded: Counts = field(default_factory=Counter)  # node that has more
    pairs: Counts = field(default_factory=Counter)  # (site, value, value) → rows, where it has exactly two
    wide: Counts = field(default_factory=Counter)  # site that has more than two

    @classmethod
    def of_levels(cls, column: Levels) -> "Facts":
        counts = zip(column.labels, column.counts().tolist(), strict=True)
        levels = summed((tidy(label), count) for label, count in counts if count)
        declared = sorted((column.declared_places() or {}).items(), key=lambda item: item[1])
        identifier = len(levels) > max(FEW_LEVELS, 0.95 * levels.total())
        return cls(
            traits=Counter(undeclared=int(not declared), identifier=identifier * levels.total()),
            levels=levels,
            votes=Counter(levels.keys()),
            places=Counter([*itertools.pairwise(declared), *zip(declared)]),
            apart=Counter(column.apart.intersection(map(key_of, levels)) if column.apart else ()),
        )

    @classmethod
    def from_counts(cls, counts: Counts) -> "Facts":
        return cls(**parted(counts))

    @property
    def counts(self) -> Counts:
        return joined(vars(self))

    @property
    def rows(self) -> int:
        return self.numbers.total() + self.texts.total()

    @property
    def is_disputed(self) -> bool:
        """Whether some node has not read it as a category, although it has text or levels somewhere."""
        return bool(self.traits["no levels"] and (self.texts or self.levels))

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys(value for _, value in self.values))

    def in_declared_order(self, labels: list[str], key: Callable[[str], str]) -> list[str]:
        """The labels as they are, unless every table declares an order."""
        if self.traits["undeclared"] or not self.places:
            return labels
        spelled = {key(label): label for label in labels}
        declared = [{key(label): place for label, place in run} for run in self.places]
        return [spelled[found] for found in declared_order(list(spelled), declared)]

    def without_rare(self, least: int, exact: bool) -> "Facts":
        """With no name that fewer than `least` rows have, and no count finer than a decision needs.

        The trait `rare` says that a level, or one of a number's two values, has lost its name.
        """

        def key(label: str) -> str:
            return key_of(label, exact, self.apart)

        spelled = self.levels or summed((value, rows) for (_, value), rows in self.values.items())
        rows = summed((key(label), count) for label, count in spelled.items())
        # A rare spelling of a common level goes under the commonest one.
        usual = {key(label): label for label, _ in reversed(spelled.most_common())}
        names = {
            label: label if count >= least else plain_label(usual[key(label)], self.apart)
            for label, count in spelled.items()
            if rows[key(label)] >= least
        }
        known = {key(label): name for label, name in names.items()}
        rare = len(names) < len(spelled)
        is_category = bool(self.levels) or (len(rows) <= 2 and not self.uncoded)
        coded = is_category or not rare

        def passes(*labels: str) -> bool:
            return all(key(label) in known for label in labels)

        def rounded(counts: Counts) -> Counts:
            return Counter({name: max(least, 1 << count.bit_length() - 1) for name, count in counts.items()})

        return replace(
            self,
            numbers=rounded(self.numbers),
            texts=rounded(self.texts),
            traits=Counter({*self.traits, *["rare"] * (rare and is_category)} - {"identifier"}),
            levels=Counter(
                {names[label]: max(least, LEAST_CLASS) for label in self.levels if label in names}
            ),
            votes=summed((names[label], count) for label, count in self.votes.items() if label in names),
            places=Counter(
                tuple((names[label], place) for label, place in run)
                for run in self.places
                if passes(*dict(run))
            ),
            apart=Counter(number for number in self.apart if number in map(key_of, names)),
            values=Counter({(node, known[key(value)]) for node, value in self.values if passes(value)}),
            uncoded=Counter(self.uncoded.keys() if coded else self.nodes.keys()),
            pairs=Counter(
                {
                    (site, *(known[key(value)] for value in pair)): NOTABLE_SITE
                    if count >= NOTABLE_SITE
                    else 1
                    for (site, *pair), count in self.pairs.items()
                    if count >= least and passes(*pair)
                }
            ),
            wide=Counter(self.wide.keys()),
        )
