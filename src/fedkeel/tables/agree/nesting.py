"""Whether the groups of a mixed model lie within sites."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.agree.names import table_of
from fedkeel.tables.agree.survey_task import SURE_IDENTIFIER
from fedkeel.tables.counts import Counts
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.groups import group_codes, group_labels, names_sites
from fedkeel.tables.site.keys import key_of
from fedkeel.tables.site.source import Source


class Shared(NamedTuple):
    names: Annotated[Counts, TOTAL]
    """The sites at which each name of a group occurs. These stay with the sites."""
    found: Annotated[int, TOTAL] = 0
    """Above zero if several sites use one name."""


@dataclass(frozen=True)
class AskShared(SourceTask):
    design: str

    def disclosure(self) -> Disclosure:
        design = Design.from_json(self.design)
        return Disclosure(design.study, design)

    def client(self, source: Source) -> Shared:
        design, node = Design.from_json(self.design), source.node
        table, grouping = table_of(source, design.study), design.random
        if table is None or grouping is None or any(names_sites(table, name) for name in grouping.columns):
            return Shared(Counter())
        rows = design.used_rows(node)
        _, firsts, sizes = np.unique(group_codes(grouping, rows), return_index=True, return_counts=True)
        names = [key_of(label) for label in group_labels(grouping, Rows(table, rows.positions[firsts]))]
        # As with the levels of a category, a real site pools no name that may be a patient's.
        pooled = (sizes >= node.min_cell) & (not node.guarded or len(names) <= SURE_IDENTIFIER)
        common = {name for name, safe in zip(names, pooled, strict=True) if safe}
        here = sum(count > 1 for name, count in Counter(names).items() if name not in common)
        return Shared(Counter(name for name in names if name in common), here)

    def released(self, total: Shared, min_cell: int) -> Shared:
        return Shared(Counter(), int(total.found or any(sites > 1 for sites in total.names.values())))


def check_nesting(federation: Federation, design: Design) -> None:
    """It takes one exchange, unless the groups are the values of the site column."""
    if design.random is None or design.site_column in design.random.columns:
        return
    if federation.ask(AskShared(design.for_sites.json).client).found:
        name = design.random.name
        raise InputError(
            f"some value of {name} occurs at several sites, and a group must lie within one. If each site "
            f"numbers its own groups, write site:{name} after the bar. If they really span sites, make "
            f"{name} an ordinary term, or on one table the --site"
        )
