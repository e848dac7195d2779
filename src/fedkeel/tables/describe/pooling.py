"""The nodes' tallies as one baseline table."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.errors import InputError
from fedkeel.tables.agree.agreement import ask_nodes
from fedkeel.tables.agree.levels import kept_apart
from fedkeel.tables.agree.spikes import Spikes, check_spikes
from fedkeel.tables.describe.baseline import Baseline, Line
from fedkeel.tables.describe.suppression import HIDDEN, add, suppress
from fedkeel.tables.describe.tally import MAX_CODES, MAX_LEVELS, NO_VALUE, AskTally, Tally, Variable
from fedkeel.tables.files.cells import matching, name_key, to_number
from fedkeel.tables.flow import check_losses, listing
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.site.keys import declared_order, in_order, key_of, plain_label, told_apart
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study, names_of
from fedkeel.values import check_count

if TYPE_CHECKING:
    from fedkeel.engines.federation import Federation


def describe(
    data: Any,
    by: str | None = None,
    variables: str | Iterable[str] | None = None,
    *,
    site: str | None = None,
    suppress_below: int = 5,
    **preparation: Any,
) -> Baseline:
    """A baseline table by site, or `by` a column, in one exchange.

    `data`, `site` and the keywords that prepare rows, such as `where` and `missing`, are those of `fk.fit`.
    Counts under `suppress_below` are hidden, as are means of so few rows.
    """
    study = Study.of(**preparation)
    return describe_study(open_sites(data, site, study), study, by, variables, suppress_below)


def describe_study(
    federation: "Federation", study: Study, by: str | None, variables: Any, suppress_below: int
) -> Baseline:
    check_count("suppress_below", suppress_below, least=0)
    if study.weights or study.event or study.site_intercepts:
        raise InputError(
            "a baseline table counts rows as they are: weights, event and site intercepts belong to a fit"
        )
    wanted = names_of(variables)
    tallies = ask_nodes(federation, AskTally(study.json, by, wanted, suppress_below).client, Tally)
    flows = tuple(flow for tally in tallies for flow in tally.flows)
    check_losses(flows, study)
    if sum(flow.used for flow in flows) < suppress_below:
        raise InputError(
            f"there are fewer than {suppress_below} rows in all, so every cell would be suppressed"
        )
    pool = Pool([tally for tally in tallies if tally.sizes[-1]], study, by, suppress_below)
    if unknown := [name for name in wanted if name not in pool.names]:
        raise InputError(f"no site has a column {listing(unknown)}")
    lines = [Line("Rows", "", "rows", pool.shown.tolist())]
    lines += [line for name in wanted or pool.names for line in pool.lines(name)]
    return Baseline(tuple(pool.groups), tuple(lines), suppress_below, tuple(pool.notes), flows)


class Pool:
    """Every tuple here has an item for each group, and a last for all rows."""

    def __init__(self, tallies: Sequence[Tally], study: Study, by: str | None, least: int) -> None:
        self.tallies, self.study, self.least = tallies, study, least
        self.notes: list[str] = []
        exact = study.keeps_case(by or "")
        groups = [group for tally in tallies for group in tally.groups]
        apart = {key for own in ([t.groups for t in tallies] if by else [groups]) for key in told_apart(own)}
        labels = _spellings(groups, exact, apart) if by else groups
        self.groups = labels
        if by:
            named = in_order([group for group in labels if group != NO_VALUE])
            key = functools.partial(key_of, exact=exact, apart=apart)
            self.groups = _as_declared(named, [t.places for t in tallies], key) + [NO_VALUE] * (
                NO_VALUE in labels
            )
            self.notes += [f"{note}." for note in kept_apart(by, named)]
        own = [
            {key_of(group, exact, apart): index for index, group in enumerate(tally.groups)}
            for tally in tallies
        ]
        self.places = [
            [*(index.get(key_of(group, exact, apart)) for group in self.groups), -1] for index in own
        ]
        self.sizes = self._add([tally.sizes for tally in tallies])
        self.shown = suppress(self.sizes[None], least)[0]
        # Names that one table gives to different columns are not spellings of each other at another.
        keys = (Counter(map(name_key, tally.variables)) for tally in tallies)
        self.namesakes = {key for counts in keys for key, count in counts.items() if count > 1}
        self.names = list(tallies[0].variables)
        for tally in tallies[1:]:
            self.names += [name for name in tally.variables if not self._matching(name, self.names)]

    def _matching(self, name: str, names: Collection[str]) -> list[str]:
        return [name] * (name in names) if name_key(name) in self.namesakes else matching(name, names)

    def _spread(
        self, items: Sequence[Sequence[Any]], nothing: Any, unknown: Any
    ) -> Iterator[tuple[Any, ...]]:
        """For each group, every node's item."""
        nodes = zip(self.tallies, self.places, items, strict=True)
        spread = [
            [own[place] if place is not None else unknown if tally.unnamed else nothing for place in places]
            for tally, places, own in nodes
        ]
        return zip(*spread, strict=True)

    def _add(self, counts: Sequence[Sequence[int]]) -> np.ndarray:
        return np.array([add(list(parts)) for parts in self._spread(counts, 0, HIDDEN)])

    def lines(self, name: str) -> list[Line]:
        found = [self._matching(name, tally.variables) for tally in self.tallies]
        # A node without the column has no value of it in any row.
        parts = [
            t.variables[own[0]] if own else Variable(t.sizes)
            for t, own in zip(self.tallies, found, strict=True)
        ]
        if lacking := [tally.node for tally, own in zip(self.tallies, found, strict=True) if not own]:
            self.notes.append(f"{name} is not a column at {listing(lacking)}, and counts as missing there.")
        exact, apart = self.study.keeps_case(name), {key for part in parts for key in part.apart}
        key = functools.partial(key_of, exact=exact, apart=apart)
        labels = in_order(_spellings((level for part in parts for level in part.levels or ()), exact, apart))
        numeric = not np.isnan(list(map(to_number, labels))).any()
        measured = any(part.moments for part in parts)
        fault = next((part.fault for part in parts if part.fault), "")
        if (measured and not numeric) or len(labels) > MAX_LEVELS:
            fault = (
                "it holds numbers at some sites and text at others" if measured else "it has too many levels"
            )
        if fault:
            self.notes.append(f"{name} is left out: {fault}.")
            return []
        missing = self._add([part.missing for part in parts])
        known = np.where((self.shown < 0) | (missing < 0), HIDDEN, self.sizes - missing)
        are_codes = apart or any(part.places for part in parts)
        if measured or (numeric and len(labels) > MAX_CODES and not are_codes):
            lines = [self._mean(name, parts)]
        else:
            labels = _as_declared(labels, [part.places for part in parts if part.levels], key)
            self.notes += [f"{note}." for note in kept_apart(name, labels)]
            lines = self._levels(name, labels, parts, known, key)
        if missing.any():
            lines.append(Line(name, "missing", "missing", np.where(self.shown < 0, HIDDEN, missing).tolist()))
        return lines

    def _levels(
        self,
        name: str,
        labels: list[str],
        parts: list[Variable],
        known: np.ndarray,
        key: Callable[[str], str],
    ) -> list[Line]:
        keyed = [{key(level): counts for level, counts in (p.levels or {}).items()} for p in parts]
        absent = [(HIDDEN if part.unnamed else 0,) * len(part.missing) for part in parts]
        rows = [
            [own.get(key(label), none) for own, none in zip(keyed, absent, strict=True)] for label in labels
        ]
        if any(part.unnamed for part in parts):
            labels, rows = [*labels, "(rare levels)"], [*rows, absent]
        if not rows:
            return []
        counts = suppress(np.array([self._add(row) for row in rows]), self.least, closed=self.shown < 0)
        shares = np.where((counts >= 0) & (known > 0), 100 * counts / np.maximum(known, 1), np.nan)
        return [
            Line(name, label, "level", n.tolist(), percent=p.tolist())
            for label, n, p in zip(labels, counts, shares, strict=True)
        ]

    def _mean(self, name: str, parts: list[Variable]) -> Line:
        groups = self._spread(list(map(_moments, parts)), Moments(0, 0.0, (0.0,)), None)
        pooled = [Moments.pool(group) if all(group) else None for group in groups]
        counts = np.array([[moments.count if moments else HIDDEN for moments in pooled]])
        counts = suppress(counts, self.least, closed=self.shown < 0)[0]
        shown = [moments if count > 0 else None for moments, count in zip(pooled, counts, strict=True)]
        self._note_spikes(name, parts)
        means = [moments.mean if moments else np.nan for moments in shown]
        deviations = [moments.deviation() if moments and moments.count > 1 else np.nan for moments in shown]
        return Line(name, "", "mean", counts.tolist(), mean=means, sd=deviations)

    def _note_spikes(self, name: str, parts: list[Variable]) -> None:
        """What would stop a fit is only a note here."""
        by_node = {tally.node: part for tally, part in zip(self.tallies, parts, strict=True)}
        spikes = {node: part.spikes for node, part in by_node.items() if part.spikes}
        if not spikes:
            return
        spikes |= {node: _spikes_of_levels(part) for node, part in by_node.items() if part.levels}
        try:
            check_spikes(name, spikes, self.study, counted=False)
        except InputError as spike:
            self.notes.append(f"{str(spike)[0].upper()}{str(spike)[1:]}.")


def _as_declared(
    labels: list[str], places: Sequence[dict[str, float] | None], key: Callable[[str], str]
) -> list[str]:
    """The labels in the order that the tables declare, if they all declare one."""
    if None in places:
        return labels
    spelled = {key(label): label for label in labels}
    declared = [{key(level): place for level, place in own.items()} for own in places if own]
    return [spelled[found] for found in declared_order(list(spelled), declared)]


def _spellings(labels: Iterable[str], exact: bool, apart: Collection[str]) -> list[str]:
    """The first spelling of each different level."""
    first: dict[str, str] = {}
    for label in labels:
        first.setdefault(key_of(label, exact, apart), plain_label(label, apart))
    return list(first.values())


def _moments(part: Variable) -> Sequence[Moments | None]:
    """A node's moments by group, even where it had so few different numbers that it counted them."""
    if part.moments:
        return part.moments
    groups = [
        [(to_number(level), counts[group]) for level, counts in (part.levels or {}).items()]
        for group in range(len(part.missing))
    ]
    return [
        None
        if part.unnamed or any(n < 0 for _, n in counts)
        else Moments.pool([Moments(0, 0.0, (0.0,)), *(Moments(n, value, (0.0,)) for value, n in counts)])
        for counts in groups
    ]


def _spikes_of_levels(part: Variable) -> Spikes:
    levels = part.levels or {}
    values = np.repeat(list(map(to_number, levels)), [max(counts[-1], 0) for counts in levels.values()])
    return Spikes.of(values, np.zeros(len(values), int), [len(values)])
