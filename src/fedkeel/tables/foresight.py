"""What real sites would refuse of a fit or a baseline table, found without releasing or spending anything."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import Refused
from fedkeel.methods.base import Method
from fedkeel.tables.agree.agreement import drafted
from fedkeel.tables.analyses.by_site import FitAlone
from fedkeel.tables.analyses.curve_errors import SquareInfluences
from fedkeel.tables.analyses.curves import curves_study
from fedkeel.tables.analyses.nested import rival_study
from fedkeel.tables.analyses.standardised import Compared
from fedkeel.tables.analyses.time_counts import CountTimes
from fedkeel.tables.analyses.validation import design_elsewhere
from fedkeel.tables.combinations import check_combinations
from fedkeel.tables.describe.plan import agree_plan
from fedkeel.tables.describe.tally import AskTally
from fedkeel.tables.design import Design, Weighting
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.estimating import Analysis
from fedkeel.tables.fitting.likelihood import AskTrend, Total
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.shared_baseline import ShareRisk
from fedkeel.tables.formula.terms import parse_formula
from fedkeel.tables.plan import Plan, planned
from fedkeel.tables.private.fit import foresee_private_fit
from fedkeel.tables.site.source import Source
from fedkeel.tables.study import Study, names_of

WHOLE = ""
"""In place of an extra's name, for the request itself."""

Foreseen = dict[str, Refused]


@dataclass(frozen=True)
class InTurn(SourceTask):
    """Declares several tasks, so that the guard judges each with the memory of those before it."""

    tasks: tuple[SourceTask, ...]

    def disclosure(self) -> Disclosure:
        each = tuple(task.disclosure() for task in self.tasks)
        return Disclosure(each[0].study, others=each)

    def client(self, source: Source) -> Total:
        return Total(np.zeros(1))


@dataclass(frozen=True)
class Fitting(SourceTask):
    """Declares what the exchanges of a fit will."""

    recipe: TableRecipe
    clustered: bool = False
    apart: bool = False
    batch: int = 0

    def disclosure(self) -> Disclosure:
        declared = replace(self.recipe.disclosure(), clustered=self.clustered, batch=self.batch)
        return replace(declared, apart="all") if self.apart else declared


def foresee_fit(
    federation: Federation,
    study: Study,
    analysis: Analysis,
    method: Method | None,
    running: Mapping[str, Any],
    apart: bool = False,
) -> Foreseen:
    """The refusal of the fit, or else those of its extras by name. `apart` asks for each site's own sums."""
    work, study = (
        method and method.local_work,
        replace(study, firth=analysis.firth).excluding(federation.silent),
    )
    if spending := analysis.spending(federation, study, {**running, "method": method}):
        foresee_private_fit(federation, study, spending, analysis.bounds)
        return {}
    check_combinations(federation, study, {**vars(analysis), **running, "method": method})
    try:
        plan = planned(
            federation, study, analysis.effect, analysis.propensity, bool(analysis.impute), drafted
        )
        recipe = TableRecipe(_weighted(plan).for_sites.json)
        apart |= (running.get("clients_per_round") or len(federation.names)) < len(federation.names)
        apart |= bool(work and work.selects_client)
        designs = filter(None, [plan.design, plan.of_treatment])
        passed: list[SourceTask] = [Fitting(TableRecipe(design.for_sites.json)) for design in designs]
        passed += [ShareRisk(recipe)] * analysis.shared_baseline
        passed.append(Fitting(recipe, analysis.errors == "cluster", apart, (work and work.batch_size) or 0))
        federation.foresee(InTurn(tuple(passed)).client)
    except Refused as refusal:
        return {WHOLE: refusal}
    foreseen = {}
    for name, tasks in _extras(federation, recipe, analysis, plan.compared):
        try:
            together = [*passed, *tasks()]
            federation.foresee(InTurn(tuple(together)).client)
            passed = together
        except Refused as refusal:
            foreseen[name] = refusal
    return foreseen


def _weighted(plan: Plan) -> Design:
    """The weights come from a fit, so equal ones stand in. The guard then judges the terms of both models."""
    if (model := plan.of_treatment) is None or parse_formula(model.study.formula).pooled_orders():
        return plan.design
    zeros = (0.0,) * len(model.columns)
    model = replace(model.for_sites, centres=zeros, scales=(1.0,) * len(zeros))
    return replace(plan.design, weighting=Weighting(model, zeros, "ate"))


def _recipe(federation: Federation, study: Study) -> TableRecipe:
    return TableRecipe(drafted(federation, study).for_sites.json)


def _extras(
    federation: Federation, recipe: TableRecipe, analysis: Analysis, compared: Compared | None
) -> Iterator[tuple[str, Callable[[], Sequence[SourceTask]]]]:
    """In the order in which a fit asks for them."""
    study, clustered = recipe.design.study, analysis.errors == "cluster"
    if analysis.against:
        rival = rival_study(study, analysis.against)
        yield "against", lambda: [Fitting(_recipe(federation, rival), clustered)]
    if analysis.by_site:
        yield "by_site", lambda: [FitAlone(recipe)]
    if analysis.test_hazards:
        by_curve = analysis.time_scale == "km"
        yield "test_hazards", lambda: [CountTimes(recipe.agreed) if by_curve else AskTrend(recipe, None)]
    if analysis.curves is not None:
        curves = curves_study(study, analysis.curves_by, analysis.competing)
        yield "curves", lambda: [SquareInfluences(CountTimes(_recipe(federation, curves).agreed), clustered)]
    if analysis.risk_at is not None:
        yield "risk_at", lambda: [CountTimes(recipe.agreed)]
    if analysis.validate:
        yield "validation", lambda: [FitAlone(recipe)]
    if compared:
        held = [replace(recipe.design, held=((compared.column, level),)) for level in compared.levels]
        yield "effect", lambda: [Fitting(TableRecipe(design.json)) for design in held]


def foresee_validation(federation: Federation, saved: Design, study: Study, by_site: bool) -> Foreseen:
    name, tasks = WHOLE, list[SourceTask]()
    try:
        recipe = TableRecipe(design_elsewhere(federation, saved, study).for_sites.json)
        for name, task in [(WHOLE, Fitting(recipe)), ("by_site", FitAlone(recipe))][: 1 + by_site]:  # noqa: B007
            tasks.append(task)
            federation.foresee(InTurn(tuple(tasks)).client)
    except Refused as refusal:
        return {name: refusal}
    return {}


def foresee_describe(
    federation: Federation, study: Study, by: str | None, variables: Any, suppress_below: int
) -> Foreseen:
    try:
        study = study.excluding(federation.silent)
        plan, *_ = agree_plan(federation, study, by, names_of(variables), suppress_below)
        federation.foresee(InTurn((AskTally(plan.json),)).client)
    except Refused as refusal:
        return {WHOLE: refusal}
    return {}
