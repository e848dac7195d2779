"""The likelihood-ratio test of two nested models, on the rows that are complete for both."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from fedkeel.errors import InputError
from fedkeel.exchange.task import Task
from fedkeel.problems.gram import gram
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.design import Design
from fedkeel.tables.fitting import inference, rank
from fedkeel.tables.fitting.likelihood import Total
from fedkeel.tables.fitting.model import Model, specify_agreed
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.solve import Solution, solve


class LikelihoodRatio(NamedTuple):
    smaller: str
    larger: str
    rows: int
    chi_square: float
    df: int
    p_value: float

    def __str__(self) -> str:
        return (
            f"Likelihood-ratio test of {self.smaller} against {self.larger}, "
            f"on their {self.rows:,} common rows: chi-square {self.chi_square:.4f}, "
            f"df {self.df}, p = {self.p_value:.3g}."
        )


@dataclass(frozen=True)
class JointGram(Task):
    recipe: TableRecipe
    other: TableRecipe

    def client(self, source: Any) -> Total:
        first, second = self.recipe.rows(source).design, self.other.rows(source).design
        ones = np.ones(first.shape[0])
        baseline = ones[:, None] * self.recipe.design.family.has_baseline  # which absorbs any constant
        stack = sparse.hstack if sparse.issparse(first) or sparse.issparse(second) else np.hstack
        return Total(gram(stack([baseline, first, second]), ones))


def likelihood_ratio(model: Model, solution: Solution, against: str, runs: list[Solution]) -> LikelihoodRatio:
    """Fit `against` to the model's rows, adding that run to `runs`. Either model may be the smaller."""
    study = dataclasses.replace(
        model.design.study, formula=against, common_with=(model.design.study.formula,)
    )
    federation = model.likelihood.federation
    design = agree(federation, study)
    if _setting(design) != _setting(model.design):
        raise InputError(
            "a likelihood-ratio test needs two models with the same outcome, offsets, strata and rows"
        )
    if design.columns:
        other = specify_agreed(federation, design, 0, model.shared_baseline)
        _check_nested(*sorted([model, other], key=lambda each: each.recipe.size))
        runs.append(solved := solve(other, progress=False))
        if solved.status != "converged":
            raise InputError(f"there is nothing to test against: {against} has no fit ({solved.status})")
        size, rival = other.recipe.size, inference.statistics(other, solved.end.terms)
    else:  # a Cox model with no terms is this one at zero
        size, rival = 0, inference.statistics(model, model.likelihood.terms(np.zeros(model.recipe.size)))
    gain = inference.statistics(model, solution.end.terms)["log-likelihood"] - rival["log-likelihood"]
    statistic, df = 2 * abs(gain), abs(model.recipe.size - size)
    own = model.design.study.formula
    smaller, larger = (against, own) if size < model.recipe.size else (own, against)
    return LikelihoodRatio(smaller, larger, design.rows, statistic, df, float(special.chdtrc(df, statistic)))


def _setting(design: Design) -> tuple[Any, ...]:
    codes = design.outcome_code, design.time_code, design.offset_codes
    return design.outcome, codes, design.strata, design.rows


def _check_nested(smaller: Model, larger: Model) -> None:
    small, large = smaller.design, larger.design
    nested = smaller.recipe.size < larger.recipe.size
    if nested and not set(small.columns) <= set(large.columns):  # x may still lie within a spline of x
        joint = larger.likelihood.federation.ask(JointGram(larger.recipe, smaller.recipe).client).value
        nested = not rank.independent(joint / large.rows, 1.0)[1 + len(larger.recipe.kept) :].any()
    if not nested:
        raise InputError(
            f"{small.study.formula} is not a special case of {large.study.formula} with fewer parameters, "
            "so a likelihood-ratio test does not apply; compare their AIC"
        )
