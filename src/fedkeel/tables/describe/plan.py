"""The first exchange of a baseline table, which agrees on its groups, its columns and their levels."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.privacy.limits import Refusal
from fedkeel.tables.agree.levels import kept_apart
from fedkeel.tables.agree.names import Counted, Names, count_names, table_of
from fedkeel.tables.counts import ALL_SITES, Counts, joined, parted, summed
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.files import SiteError
from fedkeel.tables.files.cells import to_number
from fedkeel.tables.flow import (
    Flow,
    check_losses,
    count_flows,
    listing,
    read_flows,
    some_of,
    without_small_counts,
)
from fedkeel.tables.formula import syntax
from fedkeel.tables.record import Record
from fedkeel.tables.site.columns import Numbers
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.facts import Facts
from fedkeel.tables.site.keys import in_order, key_of, plain_label
from fedkeel.tables.site.source import Source
from fedkeel.tables.study import Study

MAX_LEVELS = 40
MAX_GROUPS = 1_000
MAX_CODES = 6  # whole numbers from −1 to 9 are counted as levels, if there are no more than these
NO_VALUE, RARE = "(missing)", "(rare levels)"


@dataclass(frozen=True)
class Variable:
    name: str
    levels: tuple[str, ...] | None  # None for a number, which gets a mean
    strict: bool = False  # some table has another column whose name differs only in case or separators


@dataclass(frozen=True)
class Plan(Record):
    study: Study
    by: str | None
    groups: tuple[str, ...]
    variables: tuple[Variable, ...]
    least: int


@dataclass(frozen=True)
class AskColumns(SourceTask):
    study: str
    by: str | None
    wanted: tuple[str, ...]
    least: int

    def disclosure(self) -> Disclosure:
        return Disclosure(Study.from_json(self.study))

    def client(self, source: Source) -> Counted:
        node = source.node
        if (table := table_of(source, Study.from_json(self.study))) is None:
            return Counted(Counter())
        parts, rows = {"flows": count_flows(table.flows(), node.shown_as)}, table.chosen
        if not len(rows):
            return Counted(joined(parts))
        others = (name for name in table.available if name != table.spelling(self.by))
        names, facts, faults = tuple(filter(table.has, self.wanted or others)), {}, Counter[tuple[str, str]]()
        for name in names:
            try:
                facts[name] = _facts(rows, name).counts
            except SiteError as error:
                if self.wanted:
                    raise
                faults[name, error.public if node.guarded else str(error)] = 1
        if self.by:
            column = rows.category(syntax.quoted(self.by))
            groups, absent = Facts.of_levels(column), int(column.missing().sum())
            groups.levels[NO_VALUE], groups.votes[NO_VALUE] = absent, absent > 0
            if len(+groups.levels) > MAX_GROUPS:
                raise table.sheet.fault(
                    f"--by {self.by} makes more than {MAX_GROUPS:,} groups, which is the limit"
                )
            parts["groups"] = groups.counts
        parts |= count_names(table, names, node.shown_as(table.name))
        return Counted(joined({**parts, "facts": joined(facts), "faults": faults}))

    def released(self, total: Counted, min_cell: int) -> Counted:
        if min_cell <= 1:
            return total
        parts, study, least = parted(total.counts), Study.from_json(self.study), max(self.least, min_cell)
        if 0 < sum(flow.used for flow in read_flows(parts["flows"], ())) < min_cell:
            raise Refusal(f"there are fewer than {min_cell} rows in all; widen --where")
        names = Names(parts)
        facts = {
            names.spelled[key]: _settled(own, study.keeps_case(key)).without_rare(
                least, study.keeps_case(key)
            )
            for key, own in _by_column(parts["facts"], names).items()
        }
        parts["facts"] = joined({name: own.counts for name, own in facts.items()})
        groups, exact = Facts.from_counts(parts["groups"]), study.keeps_case(self.by or "")
        sizes = summed((key_of(label, exact, groups.apart), rows) for label, rows in groups.levels.items())
        groups, strays = groups.without_rare(least, exact), sum(n for n in sizes.values() if n < least)
        if 0 < strays < least:  # to hide them, a whole other group would have to be hidden too
            groups = replace(groups, traits=groups.traits - Counter(["rare"]) + Counter(["strays"]))
            used = max(
                (key for key in parts["flows"] if key[1] == ("rows", "used")), key=parts["flows"].__getitem__
            )
            parts["flows"] -= Counter({used: strays})
        parts["groups"] = groups.counts
        parts["flows"], parts["least"] = without_small_counts(parts["flows"], min_cell), Counter([least])
        return Counted(joined(parts))


def _facts(rows: Rows, name: str) -> Facts:
    code = syntax.quoted(name)
    column = rows.value(code)
    absent = column.missing()
    if absent.all():
        return Facts()
    known = Rows(rows.table, rows.positions[~absent]) if absent.any() else rows
    if isinstance(column, Numbers) or (not column.declared and Rows.mostly_numbers(column)):
        values = known.numbers(code)
        # The first rows nearly always show that a measurement is one, which saves a pass over it.
        distinct = (
            head if len(head := set(values[:100].tolist())) >= MAX_LEVELS / 2 else set(pd.unique(values))
        )
        are_small = len(distinct) <= MAX_CODES and distinct <= set(range(-1, 10))
        if not are_small and not (len(distinct) < MAX_LEVELS / 2 and known.category(code).apart):
            return Facts(traits=Counter(measured=1))
    facts = Facts.of_levels(rows.category(code))
    if len(facts.levels) > MAX_LEVELS or len(facts.levels) == len(known) > 8:
        raise rows.table.sheet.fault(f"column {name} has too many different texts to list")
    return facts


def _by_column(facts: Counts, names: Names) -> dict[str, Facts]:
    pooled: defaultdict[str, Counts] = defaultdict(Counter)
    for name, own in parted(facts).items():
        pooled[names.key(name)].update(own)
    return {key: Facts.from_counts(own) for key, own in pooled.items()}


def _settled(facts: Facts, exact: bool) -> Facts:
    """Without levels, and with the reason as its one trait, unless the column is counted by level."""
    labels = {key_of(label, exact, facts.apart): label for label in facts.levels}.values()
    numeric = not np.isnan(list(map(to_number, labels))).any()
    if facts.traits["mixed"] or (facts.traits["measured"] and not numeric):
        return Facts(traits=Counter(mixed=1))
    if facts.traits["many"] or len(labels) > MAX_LEVELS:
        return Facts(traits=Counter(many=1))
    if facts.traits["measured"] or (
        numeric and len(labels) > MAX_CODES and not (facts.apart or facts.places)
    ):
        return Facts(traits=Counter(measured=1))
    return facts


def _labels(name: str, facts: Facts, study: Study, notes: list[str]) -> tuple[str, ...]:
    """The first spelling of each level, in order."""
    key = functools.partial(key_of, exact=study.keeps_case(name), apart=facts.apart)
    first = {
        key(label): plain_label(label, facts.apart) for label in reversed(facts.levels) if label != NO_VALUE
    }
    labels = facts.in_declared_order(in_order(list(first.values())), key)
    notes += [f"{note}." for note in kept_apart(name, labels)]
    return (*labels, *[NO_VALUE] * (NO_VALUE in facts.levels), *[RARE] * bool(facts.traits["rare"]))


def agree_plan(
    federation: Federation, study: Study, by: str | None, wanted: Sequence[str], least: int
) -> tuple[Plan, list[Flow], list[str]]:
    """The plan, the flow of rows, and notes."""
    parts = parted(federation.ask(AskColumns(study.json, by, tuple(wanted), least).client).counts)
    flows, names, notes = read_flows(parts["flows"], federation.names), Names(parts), list[str]()
    check_losses(flows, parts["flows"], study)
    least = max(parts["least"], default=least)
    if sum(flow.used for flow in flows) < least:
        raise InputError(f"there are fewer than {least} rows in all, so every cell would be suppressed")
    if unknown := [name for name in wanted if not names.having(name)]:
        raise InputError(f"no site has a column {listing(unknown)}")
    sites = tuple(flow.site for flow in flows if flow.used)
    groups = _labels(by, Facts.from_counts(parts["groups"]), study, notes) if by else sites
    if Facts.from_counts(parts["groups"]).traits["strays"]:
        notes.append(f"Fewer than {least} rows have no {by}, or a rare one. They are left out of the table.")
    if ALL_SITES in groups and not by:
        notes.append(
            "The sites' figures were added before anyone read them, so none has a column of its own."
        )
    facts, variables = _by_column(parts["facts"], names), []
    faults = {names.key(name): fault for name, fault in reversed(parts["faults"])}
    for name in wanted or names.spelled.values():
        if lacking := names.lacking(name):
            notes.append(f"{name} is not a column at {some_of(lacking)}, and counts as missing there.")
        own = _settled(facts.get(names.key(name), Facts()), study.keeps_case(name))
        if fault := next(
            (_FAULTS[trait] for trait in own.traits if trait in _FAULTS), faults.get(names.key(name))
        ):
            notes.append(f"{name} is left out: {fault}.")
        else:
            levels = None if own.traits["measured"] else _labels(name, own, study, notes)
            variables.append(Variable(name, levels, names.is_distinct(name)))
    return Plan(study, by, groups, tuple(variables), least), flows, notes


_FAULTS = {"mixed": "it holds numbers at some sites and text at others", "many": "it has too many levels"}
