"""Sites score a model's predictions of their rows, and send back sums."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import numpy as np
import scipy
from scipy import special

from fedkeel.engines.federation import SourceTask
from fedkeel.exchange.reduce import EACH, TOTAL
from fedkeel.tables.analyses.calibration import Lines, calibrated, has_calibration, line_sums
from fedkeel.tables.design import Design
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.families.base import Arrays, Scores
from fedkeel.tables.families.concordance import auc_and_error, by_risk
from fedkeel.tables.fitting.likelihood import OVERFLOW
from fedkeel.tables.fitting.recipe import TableRecipe
from fedkeel.tables.prediction import predict
from fedkeel.tables.site.source import Source, TableStore

FEWEST_ROWS = 10
"""A smaller site counts towards the overall scores, but its own are not given."""

EVERY_SITE = ""

EDGES = special.expit(np.append(np.linspace(-10, 10, 1001), np.inf))
"""The upper ends of the bins in which real sites count risks, 0.02 apart in log odds."""


class Predicted(NamedTuple):
    rows: Arrays
    weight: np.ndarray
    params: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Scoring(SourceTask):
    """The base of the tasks that work on predictions."""

    recipe: TableRecipe
    fits: tuple[tuple[str, tuple[float, ...]], ...] = ()
    """The coefficients of all the design's columns for each site's label, or for `EVERY_SITE`."""

    @classmethod
    def of(cls, recipe: TableRecipe, fits: Mapping[str, np.ndarray]) -> Self:
        return cls(recipe, tuple((label, tuple(params.tolist())) for label, params in fits.items()))

    @property
    def design(self) -> Design:
        return self.recipe.design

    def disclosure(self, lines: np.ndarray | None = None) -> Disclosure:
        """A fit without some sites was judged as it was made, and a saved one is judged here."""
        if (given := dict(self.fits).get(EVERY_SITE)) is None:
            return replace(self.recipe.disclosure(), apart="some")
        params = _standardised(self.design, np.array(given))
        if lines is not None:
            params = params * lines[0, 1] + lines[0, 0] * self.design.intercept * (
                np.arange(len(params)) == 0
            )
        return replace(self.recipe.disclosure(), models=(params,), predictions=(repr(given), self._columns))

    def _columns(self, store: TableStore) -> np.ndarray:
        """The table's rows × all that the scores take from the predictions."""
        design, metrics, rows = self.design, self.design.family.metrics, self.design.used_rows(store)
        sites, classes = rows.table.site_codes, np.arange(len(design.outcome.levels))
        width = 2 * len(classes) if "accuracy" in metrics else 3
        columns = np.zeros((len(sites), width))
        for source in store.sources(design.study).values():
            if not len(own := rows.positions[sites[rows.positions] == source.index]):
                continue
            _, weight, _, values = self.predicted(source)
            if "accuracy" in metrics:
                columns[own] = np.hstack([values, values.argmax(axis=1)[:, None] == classes])
            else:
                columns[own, 0] = values * ("predicted" in metrics)
                columns[own, 1] = (
                    scipy.stats.rankdata(values) - (len(own) + 1) / 2 if "rmse" not in metrics else 0
                )
                columns[own, 2] = np.searchsorted(EDGES, values) * ("auc" in metrics)
            columns[own] *= weight[:, None]
        return np.clip(np.nan_to_num(columns), -OVERFLOW, OVERFLOW)

    def predicted(self, source: Source) -> Predicted:
        """No rows, at a site that has no fit."""
        fits, rows = dict(self.fits), self.design.arrays(source)
        if (given := fits.get(EVERY_SITE, fits.get(self.recipe.label(source)))) is None:
            rows = rows.take(slice(0))
        params = np.zeros(self.recipe.size) if given is None else np.array(given)
        weight = np.ones(len(rows.y)) if rows.weights is None else rows.weights
        return Predicted(rows, weight, params, predict(self.design, params, rows))

    def sums(self, predicted: Predicted) -> Scores:
        if not len(predicted.weight):
            return dict.fromkeys(self.design.family.metrics, np.zeros(2))
        return self.design.family.scores(predicted.values, predicted.rows, predicted.weight)

    def lines(self, predicted: Predicted, lines: np.ndarray) -> Lines:
        params, design = predicted.params, self.design
        predictor = predicted.rows.X @ (params * design.scales) + params @ design.centres * (
            not design.family.has_baseline
        )
        return line_sums(self.design.family, predicted.rows, predictor, lines)


class AllScores(NamedTuple):
    rows: Annotated[int, TOTAL]
    sums: Annotated[Scores, TOTAL]


@dataclass(frozen=True)
class ScoreTogether(Scoring):
    def client(self, source: Source) -> AllScores:
        predicted = self.predicted(source)
        return AllScores(len(predicted.weight), self.sums(predicted))

    def client_lines(self, source: Source, lines: np.ndarray) -> Lines:
        sums = self.lines(self.predicted(source), lines)
        return Lines(*(np.nan_to_num(each, nan=OVERFLOW, posinf=OVERFLOW, neginf=0)[()] for each in sums))


class SiteScores(NamedTuple):
    site: str
    rows: int | None
    """None at a hospital that may not be shown apart."""
    scores: dict[str, float]


class OwnScores(NamedTuple):
    own: Annotated[SiteScores, EACH]


@dataclass(frozen=True)
class ScoreApart(Scoring):
    """With no fits, it only tells which sites may be shown apart."""

    def disclosure(self, lines: np.ndarray | None = None) -> Disclosure:
        return replace(super().disclosure(), apart="some")

    def client(self, source: Source) -> OwnScores:
        if not self.recipe.shows(source):
            return OwnScores(SiteScores(source.name, None, {}))
        predicted, scores = self.predicted(source), {}
        if len(predicted.weight) >= FEWEST_ROWS:
            scores = finished(self.sums(predicted))
            if "auc" in scores:
                scores["auc_se"] = auc_and_error(
                    *by_risk(predicted.values, predicted.rows.y, predicted.weight)
                )[1]
            if has_calibration(self.design):
                scores |= calibrated(self.design.family, lambda lines: self.lines(predicted, lines))
        return OwnScores(SiteScores(source.name, len(self.design.arrays(source).y), scores))


def _standardised(design: Design, params: np.ndarray) -> np.ndarray:
    """Parameters on the user's scale as those of the design's own columns."""
    family, width = design.family, len(design.columns)
    coefficients, ancillary = np.split(params, [family.blocks(design.outcome.levels) * width])
    blocks = coefficients.reshape(-1, width)
    scaled, centring = blocks * design.scales, blocks @ design.centres
    scaled[:, 0] += centring * design.intercept
    ancillary = ancillary - family.ancillary_origin(len(ancillary)) - centring[0] * family.has_thresholds
    return np.append(scaled, ancillary)


def finished(totals: Scores) -> dict[str, float]:
    ratios = {name: float(top / bottom) if bottom else np.nan for name, (top, bottom) in totals.items()}
    return {name: value**0.5 if name == "rmse" else value for name, value in ratios.items()}
