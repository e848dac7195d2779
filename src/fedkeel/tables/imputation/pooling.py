"""Multiple imputation from start to end, and Rubin's rules for the fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables.agree.agreement import measured
from fedkeel.tables.agree.gaps import Gaps
from fedkeel.tables.agree.scales import is_linear, scale_of
from fedkeel.tables.agree.values import reads
from fedkeel.tables.design import Design
from fedkeel.tables.fitting.assumptions import CAUTION
from fedkeel.tables.fitting.uncertainty import Uncertainty
from fedkeel.tables.flow import listing
from fedkeel.tables.imputation.chain import SWEEPS
from fedkeel.tables.imputation.tasks import Impute
from fedkeel.tables.imputation.together import together
from fedkeel.tables.mixed.variances import Variances
from fedkeel.tables.plan import Plan
from fedkeel.tables.results.result import Fit

OF_ONE_TABLE = ("log-likelihood", "deviance", "AIC")
"""Measures whose mean over imputations means nothing."""


def imputed_fit(
    federation: Federation,
    plan: Plan,
    analyse: Callable[[Federation, Plan], Fit],
    imputations: int,
    seed: int,
) -> Fit:
    """The plan's designs were agreed on the stand-ins."""
    gaps, designs = plan.gaps, [plan.design, *filter(None, [plan.of_treatment])]
    assert gaps is not None
    impute = Impute(tuple(design.for_sites.json for design in reversed(designs)), imputations, seed)
    federation.ask(impute.client)
    # All imputations share the first one's centres and scales, so that their coefficients mean the same.
    [designs] = together(federation, impute, lambda sites: [measured(sites, each) for each in designs], 1)
    plan = plan._replace(design=designs[0], of_treatment=plan.of_treatment and designs[1])
    fits = together(federation, impute, lambda sites: analyse(sites, plan), imputations)
    for number, fit in enumerate(fits, 1):
        if not fit.reached:
            return replace(fit, message=f"In imputation {number} of {imputations}: {fit.message}")
    if odd := sorted(
        {name for fit in fits for name in fit.collinear if any(name not in f.collinear for f in fits)}
    ):
        raise InputError(
            f"{listing(odd)} is empty or collinear in some imputations and not in others; merge rare levels"
        )
    return _pooled(fits, gaps, designs)


def _pooled(fits: list[Fit], gaps: Gaps, designs: Sequence[Design]) -> Fit:
    first, estimates = fits[0], np.array([fit.params for fit in fits])
    names, whole = first.params.index, Uncertainty.pooled(estimates, [fit.uncertainty for fit in fits])
    standardised, propensity = first.standardised, first.propensity
    if standardised is not None:
        each = [fit.standardised for fit in fits if fit.standardised is not None]
        means = np.array([one.means for one in each])
        spread = Uncertainty.pooled(means, [one.uncertainty for one in each])
        standardised = standardised._replace(means=means.mean(axis=0), uncertainty=spread)
    if propensity is not None:
        propensity = propensity.averaged([fit.propensity for fit in fits if fit.propensity is not None])
    description = [
        line
        for line in first.description
        if line not in (first.propensity.sentences if first.propensity else ())
    ]
    description += (propensity.sentences if propensity else []) + _sentences(gaps, designs, len(fits))
    if (lost := whole.lost(np.eye(len(names))).max()) > len(fits) / 50:
        description.append(
            f"Missing values cause up to {lost:.0%} of a coefficient's variance, so another set of "
            f"{len(fits)} imputations could change its standard error notably; --impute "
            f"{min(round(100 * lost), 100)} would steady it."
        )
    random = first.random and Variances.averaged([fit.random for fit in fits if fit.random])
    if first.random and random:
        description = [line for line in description if line not in first.random.notes] + random.notes
        if random.groups > len(first.sites):
            description.append(
                f"{CAUTION}the values were imputed without regard to the groups of {random.grouping}, which "
                "draws the groups together. Compare with the fit of the complete rows."
            )
    shared = [name for name in first.statistics if name not in OF_ONE_TABLE]
    return replace(
        first,
        last_params=pd.Series(estimates.mean(axis=0), names),
        covariance=pd.DataFrame(whole.covariance, names, names),
        between=pd.DataFrame(whole.between, names, names),
        imputations=len(fits),
        imputed=gaps.lacking,
        statistics={name: float(np.mean([fit.statistics[name] for fit in fits])) for name in shared},
        description=description,
        standardised=standardised,
        propensity=propensity,
        random=random,
        message=f"{first.message} in each of {len(fits)} imputations",
        tallies=pd.concat([fit.tallies for fit in fits]).groupby(level=0, sort=False).mean(),
        run=None,
    )


def _sentences(gaps: Gaps, designs: Sequence[Design], imputations: int) -> list[str]:
    counts = listing([f"{name} ({rows:,})" for name, rows in gaps.lacking.items()], 40)
    within = " and an intercept for each site" * any(design.compares_within_sites for design in designs)
    sentences = [
        f"Missing values of {counts} were imputed {imputations} times, by {SWEEPS} sweeps of chained "
        f"equations with the outcome and the other terms{within}. The fits are pooled by Rubin's rules. "
        "This assumes that values are missing at random.",
        *(note for note in gaps.notes if note not in designs[0].notes),
    ]
    design, numbers = designs[0], [gap.column for gap in gaps.study.imputed if not gap.levels]

    def is_curved(index: int) -> bool:
        factor = design.factors[index]
        own = [name for name in numbers if reads(factor, name)]
        return any(not is_linear(factor, name, scale_of(design.factors, name)) for name in own)

    imputed = {
        i for i, factor in enumerate(design.factors) if any(reads(factor, name) for name in gaps.lacking)
    }
    blocks = [
        b for b in design.blocks if any(map(is_curved, b.factors)) or len(imputed.intersection(b.factors)) > 1
    ]
    if weakened := list(dict.fromkeys(block.term for block in blocks)):
        sentences.append(
            f"{CAUTION}each value is imputed from straight lines in the other columns, which draws "
            f"{listing(weakened)} towards a straight line without interaction. Compare with the fit of the "
            "complete rows."
        )
    return sentences
