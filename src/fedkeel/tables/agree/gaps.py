"""Which columns are to be imputed, and what kind of value each holds."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.tables.agree.names import Counted, agree_dot, table_of
from fedkeel.tables.agree.scales import scale_of
from fedkeel.tables.agree.values import values_of
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.flow import NOTABLE_SITE, listing
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import Factor, has_dot, parse_formula
from fedkeel.tables.site.altered import lacking_rows
from fedkeel.tables.site.source import Source
from fedkeel.tables.study import Gap, Study

MOST_LEVELS = 30


@dataclass(frozen=True)
class AskGaps(SourceTask):
    study: str

    def disclosure(self) -> Disclosure:
        return Disclosure(Study.from_json(self.study))

    def client(self, source: Source) -> Counted:
        counts: Counter[tuple[str, str]] = Counter()
        study = Study.from_json(self.study)
        if (table := table_of(source, study)) is not None and len(rows := table.complete):
            for gap in study.imputed:
                lacking = lacking_rows(table, gap.column)[rows.positions]
                counts["lacking", gap.column] = int(lacking.sum())
                counts["known", gap.column] = int((~lacking).sum())
                counts["absent", gap.column] = int(not table.has(gap.column))
                sites = (
                    np.bincount(table.site_codes[rows.positions], ~lacking),
                    np.bincount(table.site_codes[rows.positions]),
                )
                counts["wholly", gap.column] = int(((sites[0] == 0) & (sites[1] >= NOTABLE_SITE)).any())
        return Counted(+counts)

    def released(self, total: Counted, min_cell: int) -> Counted:
        """A column that only a few rows lack looks complete, so those rows are left out as usual."""
        common = {column for (kind, column), n in total.counts.items() if kind == "lacking" and n >= min_cell}
        shown = {
            (kind, column): count if kind == "lacking" else 1
            for (kind, column), count in total.counts.items()
            if column in common and (kind != "known" or count >= min_cell)
        }
        return Counted(Counter(shown))


class Gaps(NamedTuple):
    study: Study
    """With a stand-in for each value that is to be imputed."""
    lacking: dict[str, int]
    """The rows that lack each of those columns."""
    notes: list[str]


def agree_gaps(federation: Federation, study: Study) -> Gaps:
    """The terms' columns are imputed. A row is left out if it lacks any other, such as the outcome."""
    dot = agree_dot(federation, study) if has_dot(study.formula) else ()
    formulas = [parse_formula(study.formula, dot), *map(parse_formula, study.common_with)]
    factors = list(dict.fromkeys(factor for formula in formulas for factor in formula.factors))
    fixed = {name_key(name) for formula in formulas for name in replace(formula, terms=()).columns}
    fixed |= set(map(name_key, study.missing_as_level))
    named = {name_key(name): name for factor in factors for name in syntax.columns_in(factor.code)}
    columns = [name for key, name in named.items() if key not in {*fixed, "site"}]
    while True:
        study = replace(study, imputed=tuple(map(Gap, columns)))
        counts = federation.ask(AskGaps(study.json).client).counts
        before, columns = columns, [name for name in columns if counts["lacking", name]]
        if columns == before or not federation.engine:  # on files no count is hidden
            break
    if empty := [name for name in columns if not counts["known", name]]:
        raise InputError(
            f"no site has enough values of {listing(empty)} to impute from; check its name, or take it out"
        )
    found = [_described(federation, study, factors, columns, name) for name in columns]
    notes = list(dict.fromkeys(note for _, own in found for note in own if "--" not in note))
    if absent := [name for name in columns if counts["absent", name]]:
        notes.append(
            f"Some site's table has no column {listing(absent)}, so all its values are imputed. If it has "
            "another name there, use --rename."
        )
    if wholly := [name for name in columns if counts["wholly", name] and name not in absent]:
        notes.append(
            f"Some site has no value of {listing(wholly)}; the other sites' patients stand for its own."
        )
    # The checks of each column's values have passed, and its stand-ins would only mislead them.
    study = replace(study, imputed=tuple(gap for gap, _ in found), accept=(*study.accept, *columns))
    return Gaps(study, {name: counts["lacking", name] for name in columns}, notes)


def _described(
    federation: Federation, study: Study, factors: list[Factor], columns: list[str], column: str
) -> tuple[Gap, tuple[str, ...]]:
    gaps = tuple(Gap(name, "" if name == column else None) for name in columns)
    levels, category, notes = values_of(federation, replace(study, imputed=gaps), factors, column)
    if len(levels) > MOST_LEVELS:
        raise InputError(
            f"{column} has {len(levels):,} levels, and at most {MOST_LEVELS} can be imputed; merge some with "
            f"--recode, or use --missing-as-level {column}"
        )
    if len(levels) == 1:
        raise InputError(
            f"{column} is {levels[0]} wherever it has a value, so nothing else could be imputed. If an "
            f"empty cell means something, use --missing-as-level {column}"
        )
    stand_in = levels[0] if levels else repr(scale_of(factors, column).stand_in)
    return Gap(column, stand_in, levels, category), notes
