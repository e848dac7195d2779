"""The test of two nested models, on the rows that are complete for both."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from fedkeel.engines.federation import SourceTask
from fedkeel.errors import InputError
from fedkeel.problems.gram import gram
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.fitting import inference, rank
from fedkeel.tables.fitting.likelihood import Total
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.solve import Solution, solve
from fedkeel.tables.mixed.comparison import check_nested, comparable
from fedkeel.tables.site.source import Source
from fedkeel.tables.specify import specify_agreed
from fedkeel.tables.study import Study


class Comparison(NamedTuple):
    smaller: str
    larger: str
    rows: int
    chi_square: float
    df: int
    p_value: float

    @property
    def test(self) -> str:
        return "Likelihood-ratio test"

    def __str__(self) -> str:
        return (
            f"{self.test} of {self.smaller} against {self.larger}, "
            f"on their {self.rows:,} common rows: chi-square {self.chi_square:.4f}, "
            f"df {self.df}, p = {self.p_value:.3g}."
        )


class WaldComparison(Comparison):
    """For robust or clustered errors and Firth's correction, where the likelihood ratio is not χ²."""

    @property
    def test(self) -> str:
        return "Wald test"


@dataclass(frozen=True)
class JointGram(SourceTask):
    recipe: TableRecipe
    other: TableRecipe

    def disclosure(self) -> Disclosure:
        return dataclasses.replace(self.recipe.disclosure(), others=(self.other.disclosure(),))

    def client(self, source: Source) -> Total:
        first, second = self.recipe.rows(source).design, self.other.rows(source).design
        ones = np.ones(first.shape[0])
        baseline = ones[:, None] * self.recipe.design.family.has_baseline  # which absorbs any constant
        stack = sparse.hstack if sparse.issparse(first) or sparse.issparse(second) else np.hstack
        return Total(gram(stack([baseline, first, second]), ones))


def rival_study(study: Study, against: str) -> Study:
    return dataclasses.replace(study, formula=against, common_with=(study.formula,))


def compare(model: Model, solution: Solution, against: str, errors: str) -> Comparison:
    """Fit `against` to the model's rows. Either model may be the smaller."""
    federation = model.likelihood.federation
    design = agree(federation, rival_study(model.design.study, against))
    if _setting(design) != _setting(model.design):
        raise InputError(
            "a test of nested models needs two models with the same outcome, offsets, strata and rows"
        )
    # A Cox model with no terms is this one at zero.
    empty = design.family.has_baseline and not design.columns
    other = None if empty else specify_agreed(federation, design, 0, model.shared_baseline)
    smaller, larger = (model, other) if other and other.recipe.size > model.recipe.size else (other, model)
    if smaller:
        check_nested(smaller, larger)
    wald = errors != "classical" or model.design.study.firth
    df = larger.recipe.size - (smaller.recipe.size if smaller else 0)
    within = _within(smaller, larger, wald) if smaller else np.zeros((larger.recipe.size, 0))
    if other and larger.design.random:
        model, other, first = comparable(model, other), comparable(other, model), model
        larger = model if larger is first else other
        solution = solution if model is first else _solved(model, errors)
    rival = solution
    if other and (other is larger or not wald):
        rival = _solved(other, errors)
    formulas = (against, model.design.study.formula)[:: 1 if larger is model else -1]
    if wald:
        statistic, under = _wald(larger, rival, within, errors), inference.degrees_of_freedom(larger, errors)
        p_value = special.chdtrc(df, statistic) if under is None else special.fdtrc(df, under, statistic / df)
        return WaldComparison(formulas[0], formulas[1], design.rows, statistic, df, float(p_value))
    terms = rival.end.terms if other else model.likelihood.terms(np.zeros(model.recipe.size))
    fits = inference.statistics(model, solution.end.terms), inference.statistics(other or model, terms)
    statistic = 2 * abs(fits[0]["log-likelihood"] - fits[1]["log-likelihood"])
    return Comparison(
        formulas[0], formulas[1], design.rows, statistic, df, float(special.chdtrc(df, statistic))
    )


def _solved(model: Model, errors: str) -> Solution:
    solution = solve(model, errors=inference.chosen_errors(model, errors), progress=False)
    if solution.status != "converged":
        formula = model.design.study.formula
        raise InputError(f"there is nothing to test against: {formula} has no fit ({solution.status})")
    return solution


def _wald(model: Model, solution: Solution, within: np.ndarray, errors: str) -> float:
    """The squared distance, in standard errors, of the estimates from the span of the columns `within`."""
    params, covariance = solution.params.copy(), inference.standardised_covariance(model, solution, errors)
    params[0] += model.recipe.outcome_centre / model.recipe.outcome_scale
    outside = linalg.qr(within)[0][:, within.shape[1] :]
    away = params @ outside
    return float(away @ np.linalg.solve(outside.T @ covariance @ outside, away))


def _setting(design: Design) -> tuple[Any, ...]:
    codes = design.outcome_code, design.entry_code, design.time_code, design.cluster_code, design.offset_codes
    return design.outcome, codes, design.strata, design.rows


def _within(smaller: Model, larger: Model, needed: bool) -> np.ndarray:
    """Check that the models are nested. If `needed`, give the smaller's parameters as the larger's."""
    small, large = smaller.design, larger.design
    if smaller.recipe.size < larger.recipe.size:
        if not needed and set(small.columns) <= set(large.columns):
            return np.zeros((0, 0))
        # The names do not tell all: x lies within a spline of x.
        joint = larger.likelihood.federation.ask(JointGram(larger.recipe, smaller.recipe).client).value
        split = 1 + len(larger.recipe.kept)
        if not rank.independent(joint / large.rows, 1.0)[split:].any():
            mixes = np.linalg.lstsq(joint[:split, :split], joint[:split, split:], rcond=None)[0]
            return larger.recipe.for_parameters(mixes[1:]).toarray()
    raise InputError(
        f"{small.study.formula} is not a special case of {large.study.formula} with fewer parameters, so "
        "neither can be tested against the other; test each against a model with the terms of both"
    )
