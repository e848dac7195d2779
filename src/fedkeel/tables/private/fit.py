"""`fk.fit` with `privacy=`: a design from public bounds alone, and then noisy sums."""

import dataclasses
import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.assumptions import CAUTION
from fedkeel.tables.flow import Flow
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import parse_formula
from fedkeel.tables.private import newton
from fedkeel.tables.private.bounds import Bound, Bounds
from fedkeel.tables.private.rows import BoundedRows
from fedkeel.tables.private.spending import Spending
from fedkeel.tables.private.sums import ModelRows, PrivateFit, Step, model_rows, row_wise
from fedkeel.tables.results.result import Fit
from fedkeel.tables.site.prepared import sites_among
from fedkeel.tables.site.source import open_node, open_sites
from fedkeel.tables.study import Study

SMALL_TABLE = "small-table"
MOST_COLUMNS = 200

log = logging.getLogger("fedkeel")


class Public(NamedTuple):
    """What follows from the request alone."""

    design: Design
    bounds: Bounds
    """Of the columns used."""
    rows: ModelRows
    """Made up to span them."""


def public_design(study: Study, bounds: Bounds) -> Public:
    formula = parse_formula(study.formula, tuple(bound.name for bound in bounds.columns))
    if study.family == "binomial" and (outcome := syntax.column_of(syntax.tree(formula.outcome.code))):
        bounds = Bounds((*bounds.columns, Bound(outcome, levels=("0", "1"))))
    bounds = bounds.only([*formula.columns, *syntax.columns_in(study.where or "0")])
    table = bounds.made_up()
    plain = Study(study.formula, study.family, event=study.event, accept=tuple(table))
    design = agree(open_sites({"the public bounds": table[list(map(str, formula.columns))]}), plain)
    checked = row_wise(design)
    if dataclasses.replace(design, sparse=False, pooled=()) != checked:
        raise InputError("the privacy accounting covers only terms, an offset and one outcome for each row")
    if design.offset_codes and design.family.name != "poisson":
        raise InputError("a private fit takes an offset only in a Poisson model")
    if len(design.columns) > MOST_COLUMNS:
        raise InputError(f"a private fit has at most {MOST_COLUMNS} coefficients, not {len(design.columns)}")
    (source,) = open_node(table).values()
    rows = model_rows(checked, BoundedRows.of_node(source.node, plain, bounds))
    study = dataclasses.replace(study, family=design.family.name)
    return Public(dataclasses.replace(checked, study=study, sites=(), notes=()), bounds, rows)


def foresee_private_fit(federation: Federation, study: Study, spending: Spending, given: Any) -> Public:
    """Raise at no cost whatever follows from the bounds, as a user gives them, and the sites' columns."""
    design, bounds, rows = public = public_design(study, Bounds.of(given))
    if not np.ptp(rows.y):
        raise InputError(f"within the public bounds, {design.outcome.name} has only one value")
    federation.foresee(
        PrivateFit(design.json, bounds.json, spending.charge(1)).client_size, newton.survey_of(rows)
    )
    return public


def private_fit(federation: Federation, study: Study, spending: Spending, given: Any) -> Fit:
    before, privacy = federation.ledger, spending.privacy
    design, bounds, public = foresee_private_fit(federation, study, spending, given)

    def task(share: float) -> PrivateFit:
        return PrivateFit(design.json, bounds.json, spending.charge(share))

    def ask(step: Step, share: float) -> tuple[np.ndarray, float]:
        return spending.ask(task(share).client_step, spending.charge(share), step)

    counting, survey, columns = task(newton.COUNT_SHARE), newton.survey_of(public), len(design.columns)
    size = newton.size_of(*spending.ask(counting.client_size, counting.charge, survey), survey, columns)
    too_small = size.rows < (needed := newton.rows_needed(columns, size.noise))
    if too_small:
        cause = (
            f"about {size.rows:,.0f} rows are too few for {columns} coefficients at ε = {privacy.epsilon:g}, "
            f"which need {needed:,.0f}. The estimates would be mostly noise, and have no intervals"
        )
        if federation.engine is not None and not study.accepts(SMALL_TABLE):
            raise InputError(
                f"{cause}. Counting them spent ε = {spending.epsilon:.2g}. Use fewer terms, or go on with "
                f"--accept {SMALL_TABLE}"
            )
        log.warning("%s. Real sites stop here, unless told --accept %s", cause, SMALL_TABLE)
    found = newton.estimate(ask, design.family, public, size, design.intercept)

    change = design.unstandardised(np.eye(columns))[0].T
    statement, names, rows = spending.statement(bounds), list(design.columns), round(size.rows)
    covariance = None if too_small or found.covariance is None else change @ found.covariance @ change.T
    taking_part = np.array(federation.names)[~sites_among(federation.names, study.exclude_sites)]
    flow = Flow(ALL_SITES, rows, 0, 0, rows, {})
    ledger = federation.ledger.since(before)
    reached = found.settled or covariance is None
    return Fit(
        design=dataclasses.replace(design, sites=(flow,), pooled_sites=tuple(taking_part.tolist())),
        family=design.family.name,
        l2=0.0,
        status="converged" if reached else "budget",
        message=(
            "A private estimate, which differs from the pooled answer by its noise"
            if reached
            else "The noisy steps had not settled when the privacy was spent. Narrow the public ranges to "
            "the values that are likely, or merge rare levels"
        )
        + f"; {ledger.exchanges} exchanges in all.",
        description=[*spending.sentences(statement), *_about(design, found, covariance is not None)],
        method="private newton",
        engine=federation.engine or "eager",
        ledger=ledger,
        last_params=pd.Series(change @ found.params, names),
        covariance=None if covariance is None else pd.DataFrame(covariance, names, names),
        excluded_sites=list(dict.fromkeys([*study.exclude_sites, *federation.excluded])),
        secure_sums=federation.secure_sums,
        privacy=statement,
    )


def _about(design: Design, found: newton.Estimate, with_intervals: bool) -> list[str]:
    outcome = design.outcome
    sentences = [f"The event is {outcome.name} = {outcome.event}."] * (outcome.event is not None)
    if not with_intervals:
        return [
            *sentences,
            f"{CAUTION}the noise hides how much the rows say of some coefficient, so the estimates may be "
            "far off and have no intervals. Use fewer terms, or merge rare levels.",
        ]
    spread = f", and a dispersion of {found.dispersion:.3g}" * (design.family.name == "poisson")
    sentences.append(f"The standard errors include the noise{spread}. The number of rows is noisy too.")
    alike = "They take one dispersion for all rows, and are too small for a group that varies far more."
    return sentences + [alike] * (design.family.name != "binomial")
