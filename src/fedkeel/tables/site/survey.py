"""A site's part of the first exchange: its flow of rows, and the type and levels of each variable."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedkeel.tables.agree.spikes import Spikes
from fedkeel.tables.families import FAMILIES
from fedkeel.tables.files.cells import tidy
from fedkeel.tables.flow import Flow
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.formula.terms import Factor, mentioned
from fedkeel.tables.record import Record
from fedkeel.tables.site.columns import DOUBTFUL, MAX_LEVELS, Column, Levels, Numbers
from fedkeel.tables.site.evaluate import Rows, are_typos
from fedkeel.tables.site.keys import key_of, plain_label
from fedkeel.tables.site.table import Table
from fedkeel.tables.study import EVERY_COLUMN

FEW_LEVELS = 20
USUAL_CODES = (-1, 0, 1, 2)
IDENTIFIER = (
    "It looks like an identifier, not a category: take it out of the formula (after a dot, with - NAME). "
    "If it is a quantity or a date, give it as a number"
)
_IS_CATEGORY = {"levels": True, "number": False}
_QUANTITY = re.compile(r"[-+<>≤≥~$€£( ]*\d.*")
_BAND = re.compile(r"\(?\d{1,3}(\.\d+)? ?(-|–|to|, ) ?\d{1,3}(\.\d+)?\D*")  # as of ages


@dataclass(frozen=True)
class Coding:
    """The values of a variable that has only a few."""

    values: tuple[str, ...]
    pairs: dict[str, tuple[str, str]]  # each site that has exactly two of them
    wide: tuple[str, ...]  # the sites that have more


@dataclass(frozen=True)
class Facts:
    """One variable at one node. A column of both numbers and texts may be left undecided, with no levels."""

    numbers: int = 0  # rows that hold a number
    texts: int = 0
    measured: bool = False  # it has too many different numbers to be a category
    levels: dict[str, int] | None = None
    places: dict[str, float] | None = None  # each level's place in an order that the table declares
    coding: Coding | None = None
    apart: tuple[str, ...] = ()  # the numbers whose spellings are different levels here

    @property
    def rows(self) -> int:
        return self.numbers + self.texts

    @property
    def is_identifier(self) -> bool:
        """Whether nearly every row has a level of its own."""
        return len(self.levels or ()) > max(FEW_LEVELS, 0.95 * self.rows)


@dataclass(frozen=True)
class Survey(Record):
    node: str
    site_column: str | None
    flows: tuple[Flow, ...]
    unplaced: int = 0  # rows that name no site
    lacks: tuple[str, ...] = ()  # columns that the study mentions but no row needs, and that are not here
    notes: tuple[str, ...] = ()
    dot: tuple[str, ...] = ()
    outcome: Facts = field(default_factory=Facts)
    facts: dict[str, Facts] = field(default_factory=dict)  # by the factor's name
    spikes: dict[str, Spikes] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)
    uniform: tuple[str, ...] = ()  # the sites whose own intercept would be infinite, unless it is a mean
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each site's, under site intercepts
    applied: dict[str, bool] = field(default_factory=dict)  # whether each rule changed any row
    stand_ins: dict[str, str] = field(
        default_factory=dict
    )  # the table's own name for a column, if it differs
    namesakes: tuple[str, ...] = ()  # other columns, whose names differ as little from one that is used


def take_survey(table: Table, decided: dict[str, bool], refuse_identifiers: bool) -> Survey:
    """`decided` says of columns whose type the nodes differed on whether they are categories.

    `refuse_identifiers` refuses a category that looks like an identifier here, whatever it is elsewhere.
    """
    study, flows = table.study, table.flows()
    rows = Rows(table, np.sort(table.complete.positions))  # in the file's order a whole column needs no copy
    optional = [rule.column for rule in study.rules if rule.column != EVERY_COLUMN] + mentioned(study.formula)
    lacks = tuple(name for name in optional if not table.has(name) and name != "site")
    about = (table.name, table.site_column, flows)
    unplaced = int((table.site_codes < 0).sum())
    applied = {str(rule): bool(changed.any()) for rule, changed in table.changed.items()}
    if not len(table.sheet.frame):
        raise table.sheet.fault("the table has no rows")
    if not len(rows):
        return Survey(*about, unplaced, lacks, applied=applied)

    formula, notes = table.formula, list(table.sheet.notes)
    categories = {table.spelling(name): category for name, category in decided.items()}

    spikes: dict[str, Spikes] = {}
    sites, sizes = table.site_codes[rows.positions], [flow.used for flow in flows]

    def look_for_spikes(code: str) -> None:
        for name in syntax.columns_in(code):
            if name not in spikes and isinstance(table.column(name), Numbers):
                spikes[name] = Spikes.of(rows.numbers(syntax.quoted(name)), sites, sizes)

    def facts_of(factor: Factor, category: bool | None = None) -> Facts:
        found = _survey_factor(rows, factor, categories.get(table.spelling(factor.column), category), notes)
        if refuse_identifiers and found.is_identifier and not study.accepts(factor.column or factor.name):
            fault = f"is one of {len(found.levels or ()):,} different values in {len(rows):,} rows"
            raise rows.refusal(0, factor.code, f"{fault}. {IDENTIFIER}")
        if not found.levels:
            look_for_spikes(factor.code)
        return found

    outcome = facts_of(
        formula.outcome, _IS_CATEGORY.get(FAMILIES[study.family].kinds[0]) if study.family else None
    )
    facts = {factor.name: facts_of(factor) for factor in (*formula.factors, *formula.strata)}
    for code in (*formula.offsets, *filter(None, [formula.time])):
        look_for_spikes(code)
    used = (*table.needed, *syntax.columns_in(study.where or "0"))
    return Survey(
        *about,
        unplaced,
        lacks,
        tuple(dict.fromkeys(notes)),
        formula.dot,
        outcome,
        facts,
        spikes,
        {
            code: Moments.of(table.complete.numbers(code), order)
            for code, order in formula.pooled_orders().items()
        },
        _uniform(rows, formula.outcome.code) if study.site_intercepts else (),
        _classes(rows, formula.outcome.code) if study.site_intercepts and outcome.levels else {},
        applied,
        {name: own for name in used if (own := str(table.spelling(name))) != name},
        tuple(other for name in used for other in table.namesakes(name) if other != table.spelling(name)),
    )


def _survey_factor(rows: Rows, factor: Factor, category: bool | None, notes: list[str]) -> Facts:
    """The facts of one variable on rows that have it. `category` is None where its cells are to decide."""
    if factor.basis or syntax.scaled_in(factor.code):
        return Facts(numbers=len(rows))
    category = factor.category or category
    column = rows.value(factor.code)
    if category is False or (isinstance(column, Numbers) and not category):
        checked = Numbers(rows.numbers(factor.code), isinstance(column, Numbers) and column.truth)
        return Facts(numbers=len(rows), coding=_number_coding(rows, checked))
    if isinstance(column, Numbers):
        rows.numbers(factor.code)
    levels = rows.category(factor.code)
    counts = levels.counts()
    present = np.flatnonzero(counts)
    spelled = ~np.isnan(levels.numbers) & (counts > 0)
    numbers = int(counts[spelled].sum())
    texts = len(rows) - numbers
    if not category and not levels.declared:
        doubtful = any(levels.labels[index].endswith(DOUBTFUL) for index in present)
        if doubtful or not texts or are_typos(texts, numbers, int(spelled.sum())):
            if doubtful or spelled.sum() > FEW_LEVELS:
                rows.numbers(factor.code)
            coding = None if texts else _number_coding(rows, Numbers(rows.numbers(factor.code)))
            return Facts(numbers, texts, measured=bool(spelled.sum() > 12), coding=coding)
        if _are_quantities([levels.labels[index] for index in present], len(rows)):
            rows.numbers(factor.code)
    _check_count(rows, factor, levels, len(present))
    labels = {levels.labels[index] for index in present}
    merged = [spellings for spellings in levels.merged if labels.intersection(spellings)]
    notes += [f"In {factor.name}, {' and '.join(group)} were read as one level" for group in merged[:5]]
    found = {tidy(levels.labels[index]): int(counts[index]) for index in present}
    coding = _coding(rows, levels) if len(present) <= 4 else None
    apart = tuple(sorted(levels.apart.intersection(map(key_of, found))))
    return Facts(numbers, texts, levels=found, places=levels.declared_places(), coding=coding, apart=apart)


def _are_quantities(labels: list[str], rows: int) -> bool:
    """Whether the labels are dates, percentages or amounts with units, and not bands or numbered names."""
    found = [label for label in labels if _QUANTITY.fullmatch(label) and not _BAND.fullmatch(label)]
    units = {re.sub(r"[\W\d]", "", label) for label in found}
    return (
        (len(labels) > 12 or len(labels) == rows > 8)
        and len(found) > 0.9 * len(labels)
        and len(units) < len(found)
    )


def _check_count(rows: Rows, factor: Factor, levels: Levels, count: int) -> None:
    accepted = rows.table.study.accepts(factor.column or factor.name)
    if count > MAX_LEVELS:
        raise rows.refusal(
            0, factor.code, f"is one of {count:,} levels, and the limit is {MAX_LEVELS:,}. {IDENTIFIER}"
        )
    spellings = len(levels.merged[0]) if levels.merged else 0
    if len(levels.labels) == 1 and spellings > 2 and not accepted:  # such as the genotypes AA, Aa and aa
        fault = "differs from the other values only in case. If case matters, use --case-sensitive COLUMN"
        raise rows.refusal(0, factor.code, fault)


def _number_coding(rows: Rows, column: Numbers) -> Coding | None:
    """The column's values, if they are usual codes or else no more than two."""
    if len(set(column.values[:64].tolist())) > len(USUAL_CODES):
        return None
    values = pd.unique(column.values)
    if len(values) <= 2 or np.isin(values, USUAL_CODES).all():
        return _coding(rows, column.as_levels())
    return None


def _levels_by_site(rows: Rows, column: Column) -> tuple[Levels, list[np.ndarray]]:
    """The levels that each site of the table has."""
    levels, table = column.as_levels(), rows.table
    cells = np.sort(pd.unique(table.site_codes[rows.positions] * len(levels.labels) + levels.codes))
    sites, codes = np.divmod(cells, len(levels.labels))
    return levels, np.split(codes, np.searchsorted(sites, np.arange(1, len(table.sites))))


def _coding(rows: Rows, levels: Levels) -> Coding:
    held = dict(zip(rows.table.sites, _levels_by_site(rows, levels)[1], strict=True))
    sizes = dict(zip(rows.table.sites, rows.table.per_site(rows.positions), strict=True))
    labels = [plain_label(tidy(label), levels.apart) for label in levels.labels]
    # A small site has only two values by chance, the more readily if they are no usual codes.
    least = 3 if (np.isnan(levels.numbers) | np.isin(levels.numbers, USUAL_CODES)).all() else 6
    pairs = {
        site: (labels[codes[0]], labels[codes[1]])
        for site, codes in held.items()
        if len(codes) == 2 and sizes[site] >= least
    }
    wide = tuple(site for site, codes in held.items() if len(codes) > 2)
    return Coding(tuple(labels[index] for index in np.flatnonzero(levels.counts())), pairs, wide)


def _classes(rows: Rows, code: str) -> dict[str, tuple[str, ...]]:
    levels, held = _levels_by_site(rows, rows.value(code))
    labels = list(map(tidy, levels.labels))
    return {site: tuple(labels[i] for i in codes) for site, codes in zip(rows.table.sites, held, strict=True)}


def _uniform(rows: Rows, code: str) -> tuple[str, ...]:
    """The sites with one outcome value, at which their own intercept would be infinite."""
    family = FAMILIES.get(rows.table.study.family or "")
    if syntax.scaled_in(code) or (family and family.least_squares):
        return ()
    levels, held = _levels_by_site(rows, rows.value(code))
    single = {site: codes[0] for site, codes in zip(rows.table.sites, held, strict=True) if len(codes) == 1}
    return tuple(
        site for site, code in single.items() if not family or family.unbounded_at(levels.numbers[code])
    )
