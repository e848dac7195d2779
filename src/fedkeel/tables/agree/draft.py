"""From the survey to the design, but for its moments."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fedkeel.errors import InputError
from fedkeel.tables.agree import levels
from fedkeel.tables.agree.outcome import agree_outcome
from fedkeel.tables.counts import parted
from fedkeel.tables.design import Design, Outcome
from fedkeel.tables.families import family_of
from fedkeel.tables.flow import Flow, listing
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.structure import MAX_COLUMNS, column_names, lay_out
from fedkeel.tables.formula.terms import Factor, Formula
from fedkeel.tables.site.facts import Facts
from fedkeel.tables.site.keys import in_order, key_of
from fedkeel.tables.site.prepared import SITE
from fedkeel.tables.site.survey import Survey
from fedkeel.tables.study import Study


def variables(formula: Formula, survey: Survey) -> list[tuple[Factor, Facts]]:
    """Each variable with its facts, the outcome first."""
    facts = parted(survey.facts)
    return [(factor, Facts.from_counts(facts[place])) for place, factor in enumerate(formula.variables)]


def draft(study: Study, formula: Formula, survey: Survey, flows: list[Flow]) -> Design:
    notes = [f"{node}: {note}" if survey.nodes["with rows"] > 1 else note for node, note in survey.notes]
    (_, outcome_facts), *predictors = variables(formula, survey)
    outcome, agreed = agree_outcome(formula, outcome_facts, study, notes), {}
    for factor, facts in predictors:
        levels.check_coding(factor, facts, study, notes)
        agreed[factor] = levels.agree_factor(factor, facts, study, notes)
    for _, advice in survey.verdicts:
        raise InputError(advice)

    factors = [agreed[factor] for factor in formula.factors]
    place = {factor: index for index, factor in enumerate(formula.factors)}
    terms = [tuple(place[factor] for factor in term) for term in formula.terms]
    site_column, survival = next(iter(survey.site_column), None), formula.time is not None
    if study.site_intercepts and survival:
        raise InputError(
            "a survival model has no intercepts; by default each site has its own baseline hazard"
        )
    thresholds = family_of(study.family, outcome.kind).has_thresholds
    if study.site_intercepts and thresholds:
        raise InputError(
            "an ordinal model has thresholds in place of intercepts; to let the sites differ, add (1 | site) "
            "to the formula in place of --site-intercepts"
        )
    if study.own_intercepts:
        notes.append("Each site has an intercept of its own, which it solved for and did not send")
        if any(flow.aside and not flow.set_aside for flow in flows):
            notes.append(f"A site set itself aside if {outcome.name} is the same in all its rows")
    elif study.site_intercepts:
        flows = _set_aside(flows, survey, outcome, study)
        sites = tuple(in_order([flow.site for flow in flows if flow.used]))
        if outcome.kind == "levels":
            _check_classes(sites, survey, outcome, study.keeps_case(formula.outcome.column or ""))
        terms.insert(sum(len(term) == 1 for term in terms), (len(factors),))
        factors.append(Factor(f"C({site_column or 'site'})", SITE, True, None, sites[0], sites))
    # Whatever takes the intercept's place, a category loses a level as it would beside one.
    absorbed = survival or study.own_intercepts or thresholds
    blocks = lay_out(factors, terms, formula.intercept or absorbed)[absorbed:]
    names = column_names(factors, blocks)
    columns = tuple(name for block in names for name in block)
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(f"two columns of the design would be called {twice[0]}; take out one of their terms")
    if not (columns or survival or thresholds):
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
    notes += _on_counts(study, survey, flows)
    if unplaced := survey.nodes["unplaced"]:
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
        trials_code=formula.trials,
        entry_code=formula.entry,
        cluster_code=formula.cluster,
        random=formula.random,
        offset_codes=formula.offsets,
        factors=tuple(factors),
        strata_factors=strata,
        blocks=tuple(blocks),
        pooled=(),
        columns=columns,
        terms_of_columns=tuple(block.term for block, group in zip(blocks, names, strict=True) for _ in group),
        sites=tuple(flows),
        site_column=site_column,
        unplaced=unplaced,
        notes=tuple(f"{note}." for note in notes),
        sparse=not (study.own_intercepts or formula.random)
        and len(columns) > 100
        and len(columns) > 5 * nonzero_in_a_row,
    )


def _on_counts(study: Study, survey: Survey, flows: Sequence[Flow]) -> list[str]:
    """A rule or filter that does nothing is often a slip in its spelling."""
    least = max(survey.least, default=0)
    none = f"fewer than {least} rows" if least else "no row"
    notes = [f"{rule} matches {none}" for rule in survey.rules if not survey.applied[rule]]
    if study.where and not any(flow.filtered for flow in flows):
        notes.append(f"{study.where_in_short} " + (f"leaves out {none}" if least else "holds in every row"))
    if least:
        notes.append(f"Where a filter or missing values left out {none}, those are not counted, even as read")
    return notes


def _set_aside(flows: Sequence[Flow], survey: Survey, outcome: Outcome, study: Study) -> list[Flow]:
    """A site whose own intercept would be infinite says nothing about the other coefficients."""
    if family_of(study.family, outcome.kind).least_squares:
        return list(flows)
    reason = f"{outcome.name} is the same in all its rows, so its own intercept would be infinite"
    flows = [
        replace(flow, used=0, set_aside=reason) if flow.site in survey.uniform else flow for flow in flows
    ]
    if not any(flow.used for flow in flows):
        raise InputError(
            f"{outcome.name} varies within no site, so nothing is left to fit beside site intercepts"
        )
    return flows


def _check_classes(sites: Sequence[str], survey: Survey, outcome: Outcome, exact: bool) -> None:
    """A site's own intercept for a class that it lacks would be infinite."""
    held = parted(survey.classes)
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
