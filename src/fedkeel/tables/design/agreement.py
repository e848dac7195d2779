"""The two exchanges in which sites agree on a design: types and levels first, then centres and scales."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange import EACH, Task
from fedkeel.tables.design import consensus
from fedkeel.tables.design.bases import Basis
from fedkeel.tables.design.columns import in_order, key_of
from fedkeel.tables.design.design import Design, Outcome
from fedkeel.tables.design.disclosure import disclose
from fedkeel.tables.design.evaluate import SITE
from fedkeel.tables.design.flow import Flow, check_losses, listing
from fedkeel.tables.design.formula import Factor, Formula, parse_formula
from fedkeel.tables.design.matrix import column_moments
from fedkeel.tables.design.moments import Moments
from fedkeel.tables.design.record import Record
from fedkeel.tables.design.source import Source
from fedkeel.tables.design.spikes import check_spikes
from fedkeel.tables.design.structure import MAX_COLUMNS, column_names, lay_out
from fedkeel.tables.design.study import Study
from fedkeel.tables.design.survey import Facts, Survey, take_survey
from fedkeel.tables.files.cells import matching

if TYPE_CHECKING:
    from fedkeel.engines.federation import Federation


class Said(NamedTuple):
    record: Annotated[str, EACH]  # a Record as JSON; empty from a site that another speaks for


@dataclass(frozen=True)
class Spread(Record):
    weight: float
    means: tuple[float, ...]
    squares: tuple[float, ...]


@dataclass(frozen=True)
class AskTypes(Task):
    study: str
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    wary: bool = False  # as a guarded node always is, so that an identifier's values never leave it

    def client(self, source: Source) -> Said:
        if not source.speaks:
            return Said("")
        table = source.node.table(Study.from_json(self.study))
        source.node.check(lambda: disclose("survey", table.complete, categories=self.categories))
        decided = dict.fromkeys(self.categories, True) | dict.fromkeys(self.numbers, False)
        return Said(take_survey(table, decided, self.wary or source.node.guard is not None).json)


@dataclass(frozen=True)
class AskMoments(Task):
    design: str

    def client(self, source: Source) -> Said:
        if not source.speaks:
            return Said("")
        design = Design.from_json(self.design)
        rows = design.used_rows(source.node, "moments")
        weight, means, squares = column_moments(design, rows, weights=design.responses(rows)[2])
        return Said(Spread(weight, tuple(means.tolist()), tuple(squares.tolist())).json)


def records(federation: "Federation", half: Any, kind: type[Any]) -> list[Any]:
    """Ask every site, and give each node's answer."""
    return [kind.from_json(text) for text in federation.ask(half).record if text]


def agree(federation: "Federation", study: Study) -> Design:
    """The design that the study's formula would have on the pooled table.

    It takes two exchanges, and a third only where a column holds numbers at one node and text at another.
    """
    for text in (study.formula, *study.common_with):
        parse_formula(text)  # a mistake in a formula is found before any site is asked
    surveys = records(federation, AskTypes(study.json).client, Survey)
    flows = [flow for survey in surveys for flow in survey.flows]
    for name in surveys[0].lacks:
        if all(
            name in survey.lacks for survey in surveys if not all(flow.set_aside for flow in survey.flows)
        ):
            raise InputError(f"no site has a column {name}, which the formula, --missing or --recode names")
    check_losses(flows, study)
    formula = _formula(study, _heard(surveys))
    types = {
        factor.column or factor.name: consensus.undecided(factor.column or factor.name, facts)
        for factor, facts in _facts(formula, _heard(surveys))
        if not factor.category
    }
    if any(category is not None for category in types.values()):
        categories, numbers = (tuple(name for name in types if types[name] is kind) for kind in (True, False))
        surveys = records(federation, AskTypes(study.json, categories, numbers).client, Survey)
    try:
        design = _draft(study, formula, surveys)
    except consensus.IdentifierError:
        federation.ask(AskTypes(study.json, wary=True).client)  # a node can name the file, line and value
        raise
    return _standardise(design, records(federation, AskMoments(design.json).client, Spread))


def _heard(surveys: Sequence[Survey]) -> list[Survey]:
    return [survey for survey in surveys if any(flow.used for flow in survey.flows)]


def _formula(study: Study, surveys: Sequence[Survey]) -> Formula:
    """The formula with its `.` spelled out, in the first node's order."""
    first = surveys[0]
    for other in surveys[1:]:
        for has, lacks in ((first, other), (other, first)) if set(first.dot) != set(other.dot) else ():
            if extra := [name for name in has.dot if not matching(name, lacks.dot)]:
                raise InputError(
                    f"the . in the formula stands for {listing(extra)} at {has.node}, but {lacks.node} "
                    f"has no such column. Use --rename, or leave it out with - {extra[0]}"
                )
    return parse_formula(study.formula, first.dot)


def _by_node(name: str, surveys: Sequence[Survey], field: str) -> dict[str, Any]:
    """What each node said under a name, which a `.` lets it spell in its own way."""
    said = ((survey.node, getattr(survey, field)) for survey in surveys)
    return {
        node: items[key]
        for node, items in said
        for key in ([name] if name in items else matching(name, items))
    }


def _facts(formula: Formula, surveys: Sequence[Survey]) -> list[tuple[Factor, dict[str, Facts]]]:
    """Each variable with its facts by node, the outcome first."""
    outcome = formula.outcome, {survey.node: survey.outcome for survey in surveys}
    return [outcome, *((f, _by_node(f.name, surveys, "facts")) for f in (*formula.factors, *formula.strata))]


def _draft(study: Study, formula: Formula, surveys: Sequence[Survey]) -> Design:
    """The design, but for its centres and scales."""
    heard, flows = _heard(surveys), [flow for survey in surveys for flow in survey.flows]
    notes = [
        f"{survey.node}: {note}" if len(heard) > 1 else note for survey in heard for note in survey.notes
    ]
    (_, outcome_facts), *predictors = _facts(formula, heard)
    outcome = consensus.agree_outcome(formula, outcome_facts, study, notes)
    sizes, agreed = {flow.site: flow.used for flow in flows}, {}
    for factor, facts in predictors:
        consensus.check_coding(factor, facts, sizes, study, notes)
        agreed[factor] = consensus.agree_factor(factor, facts, study, notes)
    for column in heard[0].spikes:
        check_spikes(column, _by_node(column, heard, "spikes"), study)
    pooled = {code: Moments.pool(survey.moments[code] for survey in heard) for code in heard[0].moments}
    for factor in formula.factors:
        if factor.basis and Basis(factor.basis).order:
            Basis(factor.basis).recurrence(pooled[factor.code])

    factors = [agreed[factor] for factor in formula.factors]
    place = {factor: index for index, factor in enumerate(formula.factors)}
    terms = [tuple(place[factor] for factor in term) for term in formula.terms]
    site_column, survival = surveys[0].site_column, formula.time is not None
    if study.site_intercepts:
        if survival:
            raise InputError(
                "a survival model has no intercepts; by default each site has its own baseline hazard"
            )
        flows = _set_aside(flows, heard, outcome, study)
        sites = tuple(in_order([flow.site for flow in flows if flow.used]))
        if outcome.kind == "levels":
            _check_classes(sites, heard, outcome, study.keeps_case(formula.outcome.column or ""))
        terms.insert(sum(len(term) == 1 for term in terms), (len(factors),))
        factors.append(Factor(f"C({site_column or 'site'})", SITE, True, None, sites[0], sites))
    # A baseline hazard takes the intercept's place, so a survival model's categories also lose a level.
    blocks = lay_out(factors, terms, formula.intercept or survival)[survival:]
    names = column_names(factors, blocks)
    columns = tuple(name for block in names for name in block)
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(f"two columns of the design would be called {twice[0]}; take out one of their terms")
    if not columns and not survival:
        raise InputError(f'the formula "{study.formula}" has no terms')
    strata = tuple(agreed[factor] for factor in formula.strata)
    if (count := math.prod(len(factor.levels) for factor in strata)) > MAX_COLUMNS:
        raise InputError(f"strata() makes {count:,} strata, and the limit is {MAX_COLUMNS:,}")
    notes += [
        f"{f.name} is {f.levels[0]} in every row, so it has no coefficient"
        for f in factors
        if len(f.levels) == 1
    ]
    notes += _idle(study, surveys)
    unplaced = sum(survey.unplaced for survey in surveys)
    notes += [f"{unplaced:,} row(s) with no {site_column} belong to no site and were left out"] * bool(
        unplaced
    )
    filled = sum(
        math.prod(len(Basis(b).suffixes) for i in block.factors if (b := factors[i].basis))
        for block in blocks
    )
    return Design(
        study=study,
        outcome=outcome,
        outcome_code=formula.outcome.code,
        time_code=formula.time,
        offset_codes=formula.offsets,
        factors=tuple(factors),
        strata_factors=strata,
        blocks=tuple(blocks),
        pooled=tuple(pooled.items()),
        columns=columns,
        terms_of_columns=tuple(block.term for block, group in zip(blocks, names, strict=True) for _ in group),
        sites=tuple(flows),
        site_column=site_column,
        unplaced=unplaced,
        notes=tuple(f"{note}." for note in notes),
        sparse=len(columns) > 100 and len(columns) > 5 * filled,
    )


def _idle(study: Study, surveys: Sequence[Survey]) -> list[str]:
    """A rule or filter that does nothing is often a slip in its spelling."""
    rules = dict.fromkeys(rule for survey in surveys for rule in survey.applied)
    idle = [f"{rule} matches no row" for rule in rules if not any(s.applied.get(rule) for s in surveys)]
    if study.where and not any(flow.filtered for survey in surveys for flow in survey.flows):
        idle.append(f'--where "{study.where}" holds in every row')
    return idle


def _set_aside(
    flows: Sequence[Flow], surveys: Sequence[Survey], outcome: Outcome, study: Study
) -> list[Flow]:
    """A site whose own intercept would be infinite says nothing about the other coefficients."""
    if outcome.kind == "number" and study.family != "poisson":
        return list(flows)
    aside = {site for survey in surveys for site in survey.uniform}
    reason = f"{outcome.name} is the same in all its rows, so its own intercept would be infinite"
    flows = [replace(flow, used=0, set_aside=reason) if flow.site in aside else flow for flow in flows]
    if not any(flow.used for flow in flows):
        raise InputError(
            f"{outcome.name} varies within no site, so nothing is left to fit beside site intercepts"
        )
    return flows


def _check_classes(sites: Sequence[str], surveys: Sequence[Survey], outcome: Outcome, exact: bool) -> None:
    """A site's own intercept for a class that it lacks would be infinite."""
    held = {site: classes for survey in surveys for site, classes in survey.classes.items()}
    lacking = {}
    for site in sites:
        keys = {key_of(label, exact) for label in held[site]}
        if absent := [level for level in outcome.levels if key_of(level, exact) not in keys]:
            lacking[site] = f"{site} has no row where {outcome.name} is {' or '.join(absent[:6])}"
    if lacking:
        raise InputError(
            "with site intercepts each site needs rows of every class, but "
            f"{listing(list(lacking.values()))}. Merge classes with --recode, use --exclude-site "
            f"{next(iter(lacking))}, or drop --site-intercepts and add the term site with a penalty, --l2"
        )


def _standardise(design: Design, spreads: Sequence[Spread]) -> Design:
    spreads = [spread for spread in spreads if spread.weight]
    if not spreads:
        raise InputError(f"the weights in column {design.study.weights} are all zero")
    weights = np.array([spread.weight for spread in spreads])
    means, squares = np.array([s.means for s in spreads]), np.array([s.squares for s in spreads])
    with np.errstate(all="ignore"):
        centres = means[0] + weights @ (means - means[0]) / weights.sum()
        scales = np.sqrt((squares.sum(axis=0) + weights @ (means - centres) ** 2) / weights.sum())
    if not np.isfinite(scales).all():
        raise InputError(
            f"{design.columns[np.isfinite(scales).argmin()]} is too large to compute with; rescale it"
        )
    scales[scales <= 1e-13 * np.abs(centres)] = 1
    # Centring needs an intercept or a baseline hazard to absorb it, and would fill a sparse matrix.
    centres *= not design.sparse and (design.intercept or design.time_code is not None)
    centres[: design.intercept] = 0
    return replace(design, centres=tuple((centres + 0.0).tolist()), scales=tuple(scales.tolist()))
