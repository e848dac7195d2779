"""Standardised means: the mean prediction over the study's patients, had they all had one value of a column.

Their errors come from the delta method, with the patients' other columns taken as fixed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np

from fedkeel.engines.federation import Federation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL, gather
from fedkeel.tables.agree.levels import find_level
from fedkeel.tables.agree.values import reads, values_of
from fedkeel.tables.analyses.standardised import Compared, Standardised
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.files.cells import tidy, to_number
from fedkeel.tables.fitting import inference, rank
from fedkeel.tables.fitting.links import link_of
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.fitting.profile import elimination
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.fitting.solve import Solution
from fedkeel.tables.fitting.uncertainty import Uncertainty
from fedkeel.tables.formula import syntax
from fedkeel.tables.formula.bases import Basis
from fedkeel.tables.mixed.estimates import changes
from fedkeel.tables.mixed.prediction import over_new_groups
from fedkeel.tables.site.source import Source
from fedkeel.vector import Vector

Effect = str | Mapping[str, Sequence[str | float]]
MOST_LEVELS = 20
NUDGE = 1e-5
"""On the predictor's scale. Central differences then have an error near 1e-10."""


def compared(federation: Federation, design: Design, effect: Effect) -> Compared:
    """From `"arm"`, `"age=55,75"` or `{"age": [55, 75]}`. The values of a number take an exchange."""
    if isinstance(effect, Mapping) and len(effect) == 1:
        [(column, given)] = effect.items()
        asked = list(map(tidy, np.atleast_1d(np.array(given, object))))
    elif isinstance(effect, str):
        column, _, listed = map(str.strip, effect.partition("="))
        asked = [tidy(value) for value in listed.split(",") if listed]
    else:
        raise InputError('effect is one column, such as "arm", or one with values, such as {"age": [55, 75]}')
    if design.family.has_baseline:
        raise InputError("a Cox model has no mean to standardise; its hazard ratios are its effects")
    factors = [factor for factor in design.factors if reads(factor, column)]
    if not factors:
        known = ", ".join(dict.fromkeys(name for f in design.factors for name in syntax.columns_in(f.code)))
        raise InputError(
            f"--effect {column}: no term of the formula has that column; its columns are {known}"
        )
    if category := next((factor for factor in factors if factor.category and factor.column), None):
        levels = tuple(dict.fromkeys([str(category.reference), *category.levels]))
    else:
        levels = values_of(federation, design.study, factors, column).levels
    if asked and (category or np.isnan([to_number(value) for value in asked]).any()):
        asked = [find_level(value, levels, f"--effect {column}") for value in asked]
    if len(levels := tuple(dict.fromkeys(asked)) or levels) < 2 or len(levels) > MOST_LEVELS:
        raise InputError(
            f"an effect compares 2 to {MOST_LEVELS} values of {column}. Name them, the reference first, as "
            f"in --effect {column}=A,B"
        )
    return Compared(column, levels)


class MeanSums(NamedTuple):
    """Over rows. A mean is of one level and one class."""

    rows: Annotated[np.ndarray, TOTAL]
    """The weight behind each mean."""
    predictions: Annotated[np.ndarray, TOTAL]
    slopes: Annotated[np.ndarray, TOTAL]
    """Means × parameters, with each site's own following the shared."""
    own_variance: Annotated[np.ndarray, TOTAL]
    """Means × means: what the errors of the sites' own parameters add."""
    own_products: Annotated[np.ndarray, TOTAL]
    """Parameters × means: the products of those errors with the shared scores."""


@dataclass(frozen=True)
class AskMeans(SourceTask):
    recipe: TableRecipe
    held: tuple[TableRecipe, ...]
    """The same with the column held at each level."""
    errors: str

    def disclosure(self, params: np.ndarray) -> Disclosure:
        others = tuple(replace(recipe.disclosure(), models=(params,)) for recipe in self.held)
        return replace(self.recipe.disclosure(), models=(params,), others=others)

    def client(self, source: Source, params: np.ndarray) -> MeanSums:
        """A table's sites share its arrays, so its first answers for all, a level at a time."""
        design = self.recipe.design
        size = len(self.held) * (len(design.outcome.levels) if design.outcome.kind == "levels" else 1)
        shapes = (size,), (size,), (size, len(params)), (size, size), (len(params), size)
        replies = [MeanSums(*(np.zeros(shape) for shape in shapes))]
        if source.answers_for_node:
            sites = source.node.sources(design.study).values()
            whole = {
                s: self.recipe.completed(params, self.recipe.rows(s))
                for s in sites
                if len(design.arrays(s).y)
            }
            sums = [[_sums(recipe, site, at) for site, at in whole.items()] for recipe in self.held]
            for (site, at), own in zip(whole.items(), zip(*sums, strict=True), strict=True):
                by_class = (np.stack(each, axis=1) for each in zip(*own, strict=True))
                replies.append(
                    self._shared(site, at, *(each.reshape(size, *each.shape[2:]) for each in by_class))
                )
        return gather((reply, 1) for reply in replies)

    def _shared(
        self,
        site: Source,
        params: np.ndarray,
        weight: np.ndarray,
        predictions: np.ndarray,
        slopes: np.ndarray,
    ) -> MeanSums:
        """With the site's own parameters eliminated."""
        variance, products = np.zeros((len(slopes),) * 2), np.zeros((self.recipe.size, len(slopes)))
        if len(params) > self.recipe.size:
            profile, rows, at = (
                self.recipe.objective(penalised=False),
                self.recipe.rows(site),
                Vector.of(params),
            )
            own, hessian = profile.own, len(rows.design) * profile.inner.hessian(at, rows, None)
            reach = np.linalg.lstsq(hessian[np.ix_(own, own)], slopes[:, own].T)[0]
            if self.errors == "classical":
                variance = slopes[:, own] @ reach
            elif self.errors == "robust":  # a site's own scores add up to zero, so clusters get nothing
                scores = profile.inner.score_products(at, rows)[:, own] @ reach
                variance, products = reach.T @ scores[own], elimination(hessian, own) @ scores
            slopes = slopes @ elimination(hessian, own).T
        return MeanSums(weight, predictions, slopes, variance, products)


def _sums(recipe: TableRecipe, source: Source, params: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each class: the rows' weight, the sum of their predictions, and its derivatives."""
    family, arrays, X = recipe.design.family, recipe.design.arrays(source), recipe.rows(source).design
    weight = np.ones(X.shape[0]) if arrays.weights is None else arrays.weights
    coefficients, ancillary = np.split(params, [recipe.blocks * X.shape[1]])
    scores = (X @ coefficients.reshape(recipe.blocks, -1).T).T

    def weighted(scores: np.ndarray, ancillary: np.ndarray) -> np.ndarray:
        predictors = recipe.outcome_centre + recipe.outcome_scale * scores
        predictors += 0 if arrays.offset is None else arrays.offset
        own = ancillary[: recipe.ancillary] + family.ancillary_origin(recipe.ancillary)
        mixture = over_new_groups(recipe.design, arrays.X, ancillary)
        predicted = np.sum([share * family.predict(predictors + by, own) for share, by in mixture], axis=0)
        return predicted.reshape(len(weight), -1).T * weight

    def slope(of_scores: np.ndarray | float, of_ancillary: np.ndarray | float) -> np.ndarray:
        ahead, behind = (
            weighted(scores + h * of_scores, ancillary + h * of_ancillary) for h in (NUDGE, -NUDGE)
        )
        return (ahead - behind) / (2 * NUDGE)

    slopes = [slope(unit[:, None], 0) @ X for unit in np.eye(len(scores))]
    slopes += [slope(0, unit).sum(axis=1, keepdims=True) for unit in np.eye(len(ancillary))]
    predictions = weighted(scores, ancillary).sum(axis=1)
    return np.full(len(predictions), weight.sum()), predictions, np.hstack(slopes)


def standardise(model: Model, solution: Solution, errors: str, compared: Compared) -> Standardised:
    """It takes one exchange."""
    end, design = solution.end, model.recipe.design
    recipe = end.model.recipe
    _check_estimable(model, compared.column)
    held = tuple(
        replace(recipe, agreed=replace(design, held=((compared.column, level),)).json)
        for level in compared.levels
    )
    sums = model.likelihood.federation.ask(AskMeans(recipe, held, errors).client, end.params)
    unmix = recipe.unmixed(np.eye(recipe.size))
    slopes = np.linalg.solve(unmix.T, sums.slopes.T).T
    covariance = slopes @ inference.standardised_covariance(model, solution, errors) @ slopes.T
    if errors == "classical":
        covariance += sums.own_variance * inference.error_variance(model, end.terms)
    else:
        assert end.terms.hessian is not None
        shared = sums.slopes @ rank.inverse(end.terms.hessian) @ sums.own_products
        covariance += sums.own_variance + shared + shared.T
    covariance /= np.outer(sums.rows, sums.rows)
    classes = design.outcome.levels if design.outcome.kind == "levels" else ()
    moves = slopes @ changes(end) @ slopes.T / np.outer(sums.rows, sums.rows) if design.random else None
    uncertainty = Uncertainty(covariance, inference.degrees_of_freedom(model, errors), changes=moves)
    return Standardised(compared, classes, sums.predictions / sums.rows, uncertainty, link_of(design))


def _check_estimable(model: Model, column: str) -> None:
    """A dropped column has no coefficient, yet patients given another value would need one."""
    design = model.design
    if all(is_spare(design, design.columns[j]) for j in model.recipe.dropped):
        return
    terms = {
        b.term for b in design.blocks if any(reads(design.factors[index], column) for index in b.factors)
    }
    if tangled := [design.columns[j] for j in model.entangled if design.terms_of_columns[j] in terms]:
        raise InputError(
            f"the effect of {column} cannot be estimated, since {tangled[-1]} is empty or collinear with "
            "other columns; merge levels, or take out the term that it is collinear with"
        )


def is_spare(design: Design, column: str) -> bool:
    """Whether it is the last of a natural or cyclic spline. Those add up to one, so no patient needs it."""
    bases = ((factor.name, Basis(factor.basis)) for factor in design.factors if factor.basis)
    return any(f"{name}[{b.suffixes[-1]}]" in column for name, b in bases if b.function in ("cr", "cc"))
