"""A model of treatment, whose weights the sites give their own rows; its balance; errors that allow for it.

The two models' scores are stacked. Let S be a row's weighted score in the outcome's model, T that in the
treatment's, B the inverse information of the latter, and A = Σ S (∂ log w / ∂α)ᵀ. The sandwich's middle is
then Σ (S + A B T)(S + A B T)ᵀ.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.tables.agree.agreement import Agreeing
from fedkeel.tables.agree.values import reads
from fedkeel.tables.design import Design, Weighting
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.fitting import inference
from fedkeel.tables.fitting.assumptions import CAUTION
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.solve import Solution, solve
from fedkeel.tables.flow import listing
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.terms import has_dot, parse_formula
from fedkeel.tables.site.source import Source
from fedkeel.tables.site.weighting import ESTIMANDS, Propensities
from fedkeel.tables.specify import specify_agreed
from fedkeel.vector import Vector

IMBALANCED = 0.1
"""The usual limit of a standardised difference."""
FEW_EFFECTIVE = 0.25
"""The share of an arm's rows under which a few weights dominate it."""
NUDGE = 1e-4


class Treatment(NamedTuple):
    """The fitted model of treatment."""

    model: Model
    solution: Solution
    errors: str


class Propensity(NamedTuple):
    """What a reader needs to judge the weights."""

    formula: str
    estimand: str
    coefficients: pd.DataFrame
    """Of the logistic model of treatment."""
    balance: pd.DataFrame
    """For each column of that model: the arms' means and their standardised difference, before and after."""
    arms: pd.DataFrame
    """Each arm's rows, and its effective sample size (Σw)² / Σw² under the weights."""
    errors_if_fixed: pd.Series | None
    """The robust standard errors that would take the weights as known."""

    def averaged(self, each: list[Propensity]) -> Propensity:
        """Over imputations. The errors of the treatment's coefficients follow Rubin's rules."""

        def mean(name: str) -> Any:
            return sum(getattr(one, name) for one in each) / len(each)

        estimates, errors = (
            np.array([one.coefficients[name] for one in each]) for name in ("estimate", "std_error")
        )
        variances = (errors**2).mean(axis=0) + (1 + 1 / len(each)) * estimates.var(axis=0, ddof=1)
        coefficients = mean("coefficients").assign(std_error=np.sqrt(variances))
        return self._replace(
            coefficients=coefficients, balance=mean("balance"), arms=mean("arms"), errors_if_fixed=None
        )

    @property
    def sentences(self) -> list[str]:
        sizes = [f"{a.effective:,.0f} of {a.rows:,.0f} rows with {a.Index}" for a in self.arms.itertuples()]
        found = [
            f"Rows have propensity weights from {self.formula}, for the effect among "
            f"{ESTIMANDS[self.estimand].population} ({self.estimand}). The standard errors allow for having "
            f"estimated them. The effective sample sizes are {listing(sizes)}."
        ]
        if uneven := list(self.balance.index[self.balance["weighted_difference"].abs() > IMBALANCED]):
            found.append(
                f"{CAUTION}after weighting the arms still differ by over {IMBALANCED} standard deviations in "
                f"{listing(uneven)}. Add splines or interactions to the model of treatment, or use "
                "--estimand overlap."
            )
        if self.estimand != "overlap" and (self.arms["effective"] < FEW_EFFECTIVE * self.arms["rows"]).any():
            found.append(
                f"{CAUTION}a few large weights dominate an arm, so the intervals are likely too narrow. "
                "--estimand overlap has bounded weights, and asks about patients who could have had either."
            )
        return found


def agree_treatment(federation: Federation, design: Design, formula: str, agree: Agreeing) -> Design:
    """On the rows of `design`, whose study has the formula in `common_with`."""
    if has_dot(formula):
        raise InputError("a . in the model of treatment would include the outcome; name its terms")
    parsed, study = parse_formula(formula), design.study
    if parsed.time or parsed.offsets or parsed.trials or parsed.random:
        raise InputError('the model of treatment is a plain logistic one, such as "arm ~ age + sex"')
    treatment = syntax.columns_in(parsed.outcome.code)
    if not any(reads(factor, column) for factor in design.factors for column in treatment):
        raise InputError(f"the weights balance {parsed.outcome.name}, which is not a term of {study.formula}")
    outcomes = syntax.columns_in(design.outcome_code) + syntax.columns_in(design.time_code or "0")
    if used := [column for column in outcomes if any(reads(factor, column) for factor in parsed.factors)]:
        raise InputError(f"the outcome's {used[0]} cannot be in the model of treatment; take it out")
    plain = replace(study, family=None, event=None, site_intercepts=False, own_intercepts=False, firth=False)
    agreed = agree(federation, replace(plain, formula=formula, common_with=(study.formula,)))
    if agreed.outcome.kind != "binary":
        raise InputError(
            f"propensity weights need a treatment with two values, and {parsed.outcome.name} has more; "
            "compare two at a time with --where"
        )
    return replace(agreed, sparse=False)


def weighted(
    federation: Federation, design: Design, of_treatment: Design, estimand: str, errors: str
) -> tuple[Design, Treatment]:
    """Fit the model of treatment, and give the design whose rows have its weights."""
    model = specify_agreed(federation, of_treatment, 0, False)
    inference.require_errors(model, "propensity weights")
    solution = solve(model, errors=inference.chosen_errors(model, errors), progress=False)
    if solution.status != "converged":
        raise InputError(
            f"the model of treatment has no fit ({solution.status}). If some kind of patient never, or "
            "always, had the treatment, weights cannot compare them: leave them out with --where. To see "
            f"which terms are the cause, fit {of_treatment.study.formula} alone"
        )
    coefficients = np.zeros(len(of_treatment.columns))
    coefficients[model.recipe.kept] = solution.params
    weighting = Weighting(of_treatment.for_sites, tuple(coefficients.tolist()), estimand)
    return replace(design, weighting=weighting), Treatment(model, solution, errors)


class WeightSums(NamedTuple):
    slopes: Annotated[np.ndarray, TOTAL]
    """A."""
    products: Annotated[np.ndarray, TOTAL]
    """Σ S Tᵀ, over rows or over sites."""
    sizes: Annotated[np.ndarray, TOTAL]
    """For each arm: its rows, and the sums of the user's weights, the whole weights and their squares."""
    columns: Annotated[np.ndarray, TOTAL]
    """For each arm, of each column: the sum, that of squares, and the sum under the propensity weights."""


@dataclass(frozen=True)
class AskWeighting(SourceTask):
    recipe: TableRecipe
    clustered: bool

    def disclosure(self, params: np.ndarray) -> Disclosure:
        """The guard judges a weighted design together with the terms of its model of treatment."""
        return replace(self.recipe.disclosure(), models=(params,), clustered=self.clustered)

    def client(self, source: Source, params: np.ndarray) -> WeightSums:
        design, node = self.recipe.design, source.node
        own = node.cached("arrays", ("propensities", design.json), lambda: _by_site(design, source))[
            source.index
        ]
        rows, whole = self.recipe.rows(source), design.arrays(source).weights
        assert whole is not None
        given, arms = whole / own.weights, np.array([1 - own.treated, own.treated])
        sizes = arms @ np.column_stack([whole > 0, given, whole, whole**2])
        columns = np.stack(
            [(arms * given) @ own.X, (arms * given) @ own.X**2, (arms * whole) @ own.X], axis=1
        )
        scores = own.X.T * given * own.residuals

        def summed(factors: np.ndarray) -> np.ndarray:
            return np.column_stack([self._score(rows, params, each) for each in factors])

        if self.clustered:
            products = np.outer(self._score(rows, params, np.ones(len(whole))), scores.sum(axis=1))
        return WeightSums(
            summed(own.X.T * own.slopes), products if self.clustered else summed(scores), sizes, columns
        )

    def _score(self, rows: Any, params: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Σ S × factor, as the gradient's derivative in the weights, which every family has."""
        if not (size := np.abs(factors).max(initial=0)):
            return np.zeros(len(params))
        objective = self.recipe.objective(penalised=False)

        def gradient(nudge: float) -> np.ndarray:
            weight = rows.weight * (1 + nudge * factors / size)
            nudged = (
                rows._replace(weight=weight) if hasattr(rows, "_replace") else replace(rows, weight=weight)
            )
            return objective.gradient(Vector.of(params), nudged, None).tree

        return (gradient(NUDGE) - gradient(-NUDGE)) * len(factors) * size / (2 * NUDGE)


def _by_site(design: Design, source: Source) -> list[Propensities]:
    assert design.weighting is not None
    rows = design.used_rows(source.node)
    whole = design.weighting.of(rows)
    ends = itertools.pairwise(itertools.accumulate(rows.table.per_site(rows.positions), initial=0))
    return [Propensities(whole.estimand, *(part[start:end] for part in whole[1:])) for start, end in ends]


def allow_for_weights(model: Model, solution: Solution, treatment: Treatment) -> tuple[Solution, Propensity]:
    """The solution whose sandwich is the stacked one, and the balance. It takes one exchange."""
    end, errors, kept = solution.end, treatment.errors, treatment.model.recipe.kept
    task = AskWeighting(end.model.recipe, errors == "cluster")
    sums = model.likelihood.federation.ask(task.client, end.params)
    bread, spread = (
        inference.standardised_covariance(*treatment[:2], kind) for kind in ("classical", errors)
    )
    slopes = sums.slopes[:, kept]
    shared = slopes @ bread @ sums.products[:, kept].T
    middle = end.terms.score_products + shared + shared.T + slopes @ spread @ slopes.T
    stacked = replace(solution, end=replace(end, terms=end.terms._replace(score_products=middle)))

    design, weighting = treatment.model.design, model.design.weighting
    assert weighting is not None
    arms = [f"{design.outcome.name} = {level}" for level in design.outcome.levels]
    rows, _, total, squares = sums.sizes.T
    estimate = pd.Series(treatment.model.to_user_scale(treatment.solution.params), treatment.model.names)
    return stacked, Propensity(
        formula=design.study.formula,
        estimand=weighting.estimand,
        coefficients=estimate.to_frame("estimate").assign(std_error=_errors(*treatment)).rename_axis("term"),
        balance=_balance(design, sums, weighting.estimand),
        arms=pd.DataFrame({"rows": rows, "effective": total**2 / squares}, arms),
        errors_if_fixed=_errors(model, solution, errors),
    )


def _errors(model: Model, solution: Solution, errors: str) -> pd.Series:
    return pd.Series(np.sqrt(np.diag(inference.covariance(model, solution, errors))), model.names)


@np.errstate(all="ignore")
def _balance(design: Design, sums: WeightSums, estimand: str) -> pd.DataFrame:
    """Both differences have one unit: the treated's deviation before weighting, or that of both arms."""
    rows, given, whole, _ = sums.sizes.T[:, :, None]
    before, after = sums.columns[:, 0] / given, sums.columns[:, 2] / whole
    variances = np.maximum(sums.columns[:, 1] / given - before**2, 0) * rows / (rows - 1)
    unit = np.sqrt(variances.mean(axis=0))
    if estimand == "att":
        unit = np.where(variances[1] > 1e-12 * unit**2, np.sqrt(variances[1]), unit)
    table: dict[str, np.ndarray] = {}
    for prefix, means in (("", before), ("weighted_", after)):
        untreated, treated = means * design.scales + design.centres
        table |= {f"{prefix}untreated": untreated, f"{prefix}treated": treated}
        table[f"{prefix}difference"] = np.round((means[1] - means[0]) / unit, 9) + 0.0
    return pd.DataFrame(table, list(design.columns)).iloc[int(design.intercept) :].rename_axis("term")
