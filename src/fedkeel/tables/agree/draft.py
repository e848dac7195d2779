"""From the nodes' surveys to the design, but for its centres and scales."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedkeel.errors import InputError
from fedkeel.tables.agree import levels
from fedkeel.tables.agree.outcome import agree_outcome
from fedkeel.tables.agree.spikes import check_spikes
from fedkeel.tables.design import Design, Outcome
from fedkeel.tables.families import family_of
from fedkeel.tables.files.cells import matching
from fedkeel.tables.flow import Flow, listing
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.formula.structure import MAX_COLUMNS, column_names, lay_out
from fedkeel.tables.formula.terms import Factor, Formula
from fedkeel.tables.site.evaluate import SITE
from fedkeel.tables.site.keys import in_order, key_of
from fedkeel.tables.site.survey import Facts, Survey
from fedkeel.tables.study import Study


def nodes_with_rows(surveys: Sequence[Survey]) -> list[Survey]:
    return [survey for survey in surveys if any(flow.used for flow in survey.flows)]


def _by_node(name: str, surveys: Sequence[Survey], field: str) -> dict[str, Any]:
    """What each node said under a name, which a `.` lets it spell in its own way."""
    said = ((survey.node, getattr(survey, field)) for survey in surveys)
    return {
        node: items[key]
        for node, items in said
        for key in ([name] if name in items else matching(name, items))
    }


def variables(formula: Formula, surveys: Sequence[Survey]) -> list[tuple[Factor, dict[str, Facts]]]:
    """Each variable with its facts by node, the outcome first."""
    outcome = formula.outcome, {survey.node: survey.outcome for survey in surveys}
    return [outcome, *((f, _by_node(f.name, surveys, "facts")) for f in (*formula.factors, *formula.strata))]


def draft(study: Study, formula: Formula, surveys: Sequence[Survey]) -> Design:
    with_rows, flows = nodes_with_rows(surveys), [flow for survey in surveys for flow in survey.flows]
    notes = [
        f"{survey.node}: {note}" if len(with_rows) > 1 else note
        for survey in with_rows
        for note in survey.notes
    ]
    (_, outcome_facts), *predictors = variables(formula, with_rows)
    outcome = agree_outcome(formula, outcome_facts, study, notes)
    sizes, agreed = {flow.site: flow.used for flow in flows}, {}
    for factor, facts in predictors:
        levels.check_coding(factor, facts, sizes, study, notes)
        agreed[factor] = levels.agree_factor(factor, facts, study, notes)
    for column in with_rows[0].spikes:
        check_spikes(column, _by_node(column, with_rows, "spikes"), study)
    pooled = {
        code: Moments.pool(survey.moments[code] for survey in with_rows) for code in with_rows[0].moments
    }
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
        flows = _set_aside(flows, with_rows, outcome, study)
        sites = tuple(in_order([flow.site for flow in flows if flow.used]))
        if outcome.kind == "levels":
            _check_classes(sites, with_rows, outcome, study.keeps_case(formula.outcome.column or ""))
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
    notes += [
        f"The sites {listing(alike)} differ only in punctuation, and were read as different sites"
        for alike in levels.look_alike(flow.site for flow in flows if site_column)
    ]
    notes += _without_effect(study, surveys)
    unplaced = sum(survey.unplaced for survey in surveys)
    if unplaced:
        notes.append(f"{unplaced:,} row(s) with no {site_column} belong to no site and were left out")
    nonzero_in_a_row = sum(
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
        sparse=len(columns) > 100 and len(columns) > 5 * nonzero_in_a_row,
    )


def _without_effect(study: Study, surveys: Sequence[Survey]) -> list[str]:
    """A rule or filter that does nothing is often a slip in its spelling."""
    rules = dict.fromkeys(rule for survey in surveys for rule in survey.applied)
    notes = [f"{rule} matches no row" for rule in rules if not any(s.applied.get(rule) for s in surveys)]
    if study.where and not any(flow.filtered for survey in surveys for flow in survey.flows):
        notes.append(f"{study.where_in_short} holds in every row")
    return notes


def _set_aside(
    flows: Sequence[Flow], surveys: Sequence[Survey], outcome: Outcome, study: Study
) -> list[Flow]:
    """A site whose own intercept would be infinite says nothing about the other coefficients."""
    if family_of(study.family, outcome.kind).least_squares:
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
            f"{listing(list(lacking.values()))}. Merge classes with --recode only if the study treats them "
            "as one. Otherwise drop --site-intercepts and add the term site with a penalty, --l2; or, if the "
            f"study can do without that site, use --exclude-site {next(iter(lacking))}"
        )
