"""The names under which a request, its columns and its choice of rows are remembered."""

from collections.abc import Iterable

from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import WITHIN
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.prepared import PreparedSheet
from fedkeel.tables.study import Study

LONGEST_LABEL = 160


def variables_of(table: PreparedSheet, design: Design | None) -> list[str]:
    """The columns that a request reads. A design is judged by what it computes, not by its formula."""
    codes = [table.study.where or "0"]
    if design is not None:
        codes += [factor.code for factor in (*design.factors, *design.strata_factors)]
        codes += [
            design.outcome_code,
            *design.offset_codes,
            design.time_code or "0",
            design.entry_code or "0",
        ]
        if design.weighting:
            codes += [design.weighting.model.outcome_code, *(f.code for f in design.weighting.model.factors)]
        codes += [syntax.quoted(design.study.weights)] if design.study.weights else []
    return list(dict.fromkeys(name for code in codes for name in syntax.columns_in(code)))


def aliases_of(study: Study, names: Iterable[str]) -> dict[str, str]:
    """Each name that these columns go by, with the one under which they are remembered."""
    aliases: dict[str, str] = {}
    for name in map(variable_key, names):
        olds = sorted(name_key(old) for old, new in study.rename if name_key(new) == name)
        aliases |= dict.fromkeys([name, *olds], olds[0] if olds else name)
    return aliases


def variable_key(name: str) -> str:
    return WITHIN.join(map(name_key, name.split(WITHIN)))


def selection_of(table: PreparedSheet) -> str:
    study = table.study
    return repr((study.where, study.rules, study.rename, study.exclude_sites, sorted(table.needed)))


def label_of(what: str, study: Study) -> str:
    text = what + (f" where {study.where}" if study.where else "")
    text += f" without {', '.join(study.exclude_sites)}" if study.exclude_sites else ""
    return f'"{text if len(text) <= LONGEST_LABEL else text[:LONGEST_LABEL] + "…"}"'
