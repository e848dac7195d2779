"""How sites agree on a design: types and levels first, then centres and scales. Every reply is a sum."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.agree import levels
from fedkeel.tables.agree.draft import draft, variables
from fedkeel.tables.agree.names import agree_dot, table_of
from fedkeel.tables.agree.nesting import check_nesting
from fedkeel.tables.agree.survey_task import AskTypes
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.flow import Flow, check_losses, read_flows, some_of
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.formula.terms import has_dot, parse_formula
from fedkeel.tables.site.matrix import column_moments
from fedkeel.tables.site.prepared import sites_among
from fedkeel.tables.site.source import Source
from fedkeel.tables.site.survey import Survey
from fedkeel.tables.study import Study


class Sums(NamedTuple):
    powers: Annotated[np.ndarray, TOTAL]  # the power sums of each expression or column
    rows: Annotated[np.ndarray, TOTAL]  # those really used, for each flow


@dataclass(frozen=True)
class AskMoments(SourceTask):
    design: str
    labels: tuple[str, ...]
    """Of the flows."""
    orders: tuple[tuple[str, int], ...] = ()
    """Arguments of `scale` and `poly`, with the highest power of each. With none, the design's columns."""

    def disclosure(self) -> Disclosure:
        design = Design.from_json(self.design)
        return Disclosure(design.study, design)

    def client(self, source: Source) -> Sums:
        design, node, orders = Design.from_json(self.design), source.node, dict(self.orders)
        sums = np.zeros((len(orders or design.columns), 1 + max(orders.values(), default=2)), object)
        if (table := table_of(source, design.study)) is None:
            return Sums(sums, np.zeros(len(self.labels), int))
        rows = design.used_rows(node)
        if not orders:
            weight, means, squares = column_moments(design, rows, design.responses(rows).weights)
            for place, (mean, square) in enumerate(zip(means.tolist(), squares.tolist(), strict=True)):
                sums[place] = Moments(weight, mean, (square,)).power_sums()
        # The guard has judged the rows used, and the formula's own expressions.
        allowed, taken = table.formula.pooled_orders(), rows if node.guarded else table.complete
        for place, (code, order) in enumerate(orders.items() if len(taken) else ()):
            if order > allowed.get(code, 0):
                raise table.sheet.fault(f"the formula needs no moment {order} of {code}")
            sums[place, : order + 1] = Moments.of(taken.numbers(code), order).power_sums()
        used: Counter[str] = Counter()
        for site, count in zip(table.sites, table.per_site(rows.positions), strict=True):
            used[site if site in self.labels else node.shown_as(site)] += count
        return Sums(sums, np.array([used[label] for label in self.labels]))


def agree(federation: Federation, study: Study) -> Design:
    """The design that the study's formula would have on the pooled table.

    It takes two exchanges. A `.` adds one, as do `scale` or `poly`, and a column that sites read differently.
    """
    design = _measured(federation, *_drafted(federation, study))
    check_nesting(federation, design)
    return design


def measured(federation: Federation, design: Design) -> Design:
    """The design with its moments taken again, as on imputed values."""
    orders = tuple((code, 1 + len(moments.sums)) for code, moments in design.pooled)
    return replace(_measured(federation, design, orders), sites=design.sites)


def _measured(federation: Federation, design: Design, orders: "Orders") -> Design:
    if orders:
        sums = federation.ask(_moments_of(design, orders).client).powers
        pooled = {
            code: Moments.from_power_sums(own[: n + 1]) for (code, n), own in zip(orders, sums, strict=True)
        }
        for factor in design.factors:
            if factor.basis and Basis(factor.basis).order:
                Basis(factor.basis).recurrence(pooled[factor.code])
        design = replace(design, pooled=tuple(pooled.items()))
    return _standardised(design, federation.ask(_moments_of(design, ()).client))


def drafted(federation: Federation, study: Study) -> Design:
    """The design without its moments. Only names and counts leave the sites, which remember nothing."""
    return _drafted(federation, study)[0]


Agreeing = Callable[[Federation, Study], Design]
Orders = tuple[tuple[str, int], ...]


def _moments_of(design: Design, orders: Orders) -> AskMoments:
    return AskMoments(design.for_sites.json, tuple(flow.site for flow in design.sites), orders)


def _drafted(federation: Federation, study: Study) -> tuple[Design, Orders]:
    """The design without its moments, and the pooled moments that its expressions need."""
    study = study.excluding(federation.silent)
    if study.site_intercepts and federation.engine:
        study = replace(study, own_intercepts=True)
    for text in (study.formula, *study.common_with):
        parse_formula(text)  # a mistake in a formula is found before any site is asked
    task, survey, flows = surveyed(federation, study)
    try:
        design = draft(Study.from_json(task.study), task.formula, survey, flows)
    except levels.IdentifierError:
        replace(task, refuse_identifiers=True).ask(federation)  # a node can name the file, line and value
        raise
    if study.own_intercepts and not study.family and not design.family.least_squares:
        # Only under a known family can a site tell that its intercept would be infinite.
        return _drafted(federation, replace(design.study, family=design.family.name))
    if not {flow.site for flow in flows} <= set(federation.names):
        excluded = sites_among(federation.names, study.exclude_sites)
        design = replace(design, pooled_sites=tuple(itertools.compress(federation.names, ~excluded)))
    return design, tuple(task.formula.pooled_orders().items())


def surveyed(federation: Federation, study: Study) -> tuple[AskTypes, Survey, list[Flow]]:
    """The survey on which the sites agree, and the request that gave it."""
    task = AskTypes(study.json, agree_dot(federation, study) if has_dot(study.formula) else ())
    while True:
        survey = task.ask(federation)
        flows = read_flows(survey.flows, federation.names)
        _check_names(survey)
        check_losses(flows, survey.flows, study)
        if (settled := _settled(task, survey)) == task:
            return task, survey, flows
        task = settled


def _settled(task: AskTypes, survey: Survey) -> AskTypes:
    """The survey to ask next: with disputed types decided, or else with the rows of rare levels left out."""
    found, study = variables(task.formula, survey), Study.from_json(task.study)
    named = ((factor.column or factor.name, facts) for factor, facts in found if not factor.category)
    types = {name: levels.disputed_type(name, facts) for name, facts in named}
    if not task.decided and (decided := tuple((n, kind) for n, kind in types.items() if kind is not None)):
        return replace(task, decided=decided)
    kept = {factor.code: tuple(sorted(f.levels or f.codes)) for factor, f in found if f.traits["rare"]}
    if kept and kept.items() <= set(study.kept_levels):
        raise InputError(
            f"{min(kept)} has a level that is common at some sites, but rare at one that answers alone; "
            "merge it with --recode, or keep the other levels with --where"
        )
    return replace(
        task, study=replace(study, kept_levels=tuple((dict(study.kept_levels) | kept).items())).json
    )


def _check_names(survey: Survey) -> None:
    for name, nodes in survey.lacks.items():
        if nodes == survey.nodes["taking part"]:
            raise InputError(f"no site has a column {name}, which the formula, --missing or --recode names")
    # Two names that one table gives to different columns are not spellings of each other at another.
    for node, name, own in survey.stand_ins:
        if own in survey.namesakes:
            raise InputError(
                f"{some_of([node], 'a site')} has no column {name}. "
                f"Its {own} is another column at other sites"
            )


def _standardised(design: Design, sums: Sums) -> Design:
    moments = list(map(Moments.from_power_sums, sums.powers))
    if moments and not moments[0].count:
        raise InputError(f"the weights in column {design.study.weights} are all zero")
    centres, scales = np.array([each.mean for each in moments]), np.array([m.deviation(0) for m in moments])
    if not np.isfinite(scales).all():
        raise InputError(
            f"{design.columns[np.isfinite(scales).argmin()]} is too large to compute with; rescale it"
        )
    scales[scales <= 1e-13 * np.abs(centres)] = 1
    # Centring needs an intercept or a baseline hazard to absorb it, and would fill a sparse matrix.
    centres *= not design.sparse and design.absorbs_constants
    centres[: design.intercept] = 0
    flows: list[Flow] = [
        replace(flow, used=used, withheld=flow.used - used)
        for flow, used in zip(design.sites, sums.rows.tolist(), strict=True)
    ]
    return replace(
        design, sites=tuple(flows), centres=tuple((centres + 0.0).tolist()), scales=tuple(scales.tolist())
    )
