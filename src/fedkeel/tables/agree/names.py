"""The columns that a formula's `.` stands for, which the sites agree on before anything is summed by name."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.counts import Counts, joined, parted, summed
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.flow import listing, some_of
from fedkeel.tables.site.source import Source
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import Study


class Counted(NamedTuple):
    counts: Annotated[Counts, TOTAL]


def table_of(source: Source, study: Study) -> Table | None:
    """The table, for the one site that answers for it: the last, so that little is added to its reply."""
    table = source.node.table(study)
    return table if source.name == table.sites[-1] else None


def count_names(table: Table, names: tuple[str, ...], node: str) -> dict[str, Counts]:
    return {
        "nodes": Counter([node]),
        "names": Counter((node, place, name) for place, name in enumerate(names)),
        "namesakes": Counter(table.others_like(names)),
    }


class Names:
    """The sites' columns, from the sum of their `count_names`. The first node's spelling and order hold."""

    def __init__(self, parts: dict[str, Counts]) -> None:
        self.nodes, self._distinct = parts["nodes"], set(map(name_key, parts["namesakes"]))
        rank = {node: index for index, node in enumerate(self.nodes)}
        self.spelled: dict[str, str] = {}
        for _, _, name in sorted(parts["names"], key=lambda item: (rank[item[0]], item[1])):
            self.spelled.setdefault(self.key(name), name)
        self._held = summed(((node, self.key(name)), n) for (node, _, name), n in parts["names"].items())

    def key(self, name: str) -> str:
        """Names that one table gives to different columns are not spellings of each other at another."""
        return name if self.is_distinct(name) else name_key(name)

    def is_distinct(self, name: str) -> bool:
        return name_key(name) in self._distinct

    def having(self, name: str) -> list[str]:
        return [node for node in self.nodes if self._held[node, self.key(name)]]

    def lacking(self, name: str) -> list[str]:
        return [node for node, count in self.nodes.items() if self._held[node, self.key(name)] < count]


@dataclass(frozen=True)
class AskDot(SourceTask):
    study: str

    def disclosure(self) -> Disclosure:
        return Disclosure(Study.from_json(self.study))

    def client(self, source: Source) -> Counted:
        table = table_of(source, Study.from_json(self.study))
        if table is None or not len(table.complete):
            return Counted(Counter())
        return Counted(joined(count_names(table, table.formula.dot, source.node.shown_as(table.name))))


def agree_dot(federation: Federation, study: Study) -> tuple[str, ...]:
    names = Names(parted(federation.ask(AskDot(study.json).client).counts))
    if extra := [name for name in names.spelled.values() if names.lacking(name)]:
        has, lacks = names.having(extra[0])[:1], names.lacking(extra[0])[:1]
        alike = [name for name in extra if has[0] in names.having(name) and lacks[0] in names.lacking(name)]
        raise InputError(
            f"the . in the formula stands for {listing(alike)} at {some_of(has)}, but "
            f"{some_of(lacks, 'another')} has no such column. If it has another name there, use --rename; "
            f"if the model can do without it, write - {extra[0]}"
        )
    return tuple(names.spelled.values())
