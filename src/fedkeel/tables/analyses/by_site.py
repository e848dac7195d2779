"""Each site's own estimates, which it works out alone, and how far they disagree."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd

from fedkeel.engines.federation import LocalFederation, SourceTask
from fedkeel.errors import InputError
from fedkeel.exchange.reduce import EACH
from fedkeel.tables.analyses.meta_analysis import RandomEffects, random_effects
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.fitting import inference, rank
from fedkeel.tables.fitting.model import Model, build_model, likelihood_of
from fedkeel.tables.fitting.recipe import TableRecipe, intercepts, site_columns
from fedkeel.tables.fitting.solve import solve
from fedkeel.tables.fitting.tallies import has_events
from fedkeel.tables.site.source import Source

ROWS_PER_PARAMETER = 3
"""With fewer, a site's estimates would come close to giving away its rows."""

ROUNDS = 25
"""Enough for the other coefficients to settle beside one that runs to infinity."""


TOO_SMALL = "too few rows in a cell"


class Own(NamedTuple):
    site: str
    rows: int | None
    """None at a hospital that may not be shown apart."""
    estimates: dict[str, tuple[float, float] | str] | str
    """By parameter, the estimate and its standard error or the reason for none; or one reason for all."""
    events: float | None = None


class OwnEstimates(NamedTuple):
    own: Annotated[Own, EACH]


@dataclass(frozen=True)
class FitAlone(SourceTask):
    recipe: TableRecipe
    robust: bool = False

    def disclosure(self) -> Disclosure:
        return replace(self.recipe.disclosure(), apart="some")

    def client(self, source: Source) -> OwnEstimates:
        if not self.recipe.shows(source):
            return OwnEstimates(Own(source.name, None, TOO_SMALL))
        rows = self.recipe.rows(source).design.shape[0]
        design, arrays = self.recipe.design, self.recipe.design.arrays(source)
        events = float(arrays.y.sum()) if has_events(design) and arrays.weights is None else None
        return OwnEstimates(Own(source.name, rows, self._alone(source, rows), events))

    def _alone(self, source: Source, rows: int) -> dict[str, tuple[float, float] | str] | str:
        if rows < ROWS_PER_PARAMETER * self.recipe.size:
            return "too few rows"
        design, y = self.recipe.design, self.recipe.design.arrays(source).y
        if cause := design.family.uninformative(y):
            return cause
        if design.family.has_thresholds and len(np.unique(y)) < len(design.outcome.levels):
            return "a level of the outcome is absent"
        try:
            model = build_model(likelihood_of(LocalFederation({source.name: source}), self.recipe))
        except InputError:
            return "no term varies"
        return _estimates(model, "robust" if self.robust else "classical")


def _estimates(model: Model, errors: str) -> dict[str, tuple[float, float] | str] | str:
    solution = solve(model, errors=errors, stop_if_separated=False, rounds=ROUNDS, progress=False)
    if solution.status not in ("converged", "separated"):
        return "its fit did not converge"
    # The coefficients that separation leaves alone are those of the other rows, with their curvature.
    shares, directions = solution.end.curvature
    curved = slice(solution.unbounded.shape[1], None)
    inverse = directions[:, curved] / shares[curved] @ directions[:, curved].T / model.totals.rows
    covariance = inference.covariance(model, solution, errors, inverse)
    pairs = zip(model.to_user_scale(solution.params), np.sqrt(np.abs(np.diag(covariance))), strict=True)
    estimates: dict[str, Any] = {
        name: (float(b), float(se)) for name, (b, se) in zip(model.names, pairs, strict=True)
    }
    if solution.unbounded.size:
        unbounded = itertools.compress(model.names, rank.involved(solution.unbounded))
        estimates |= dict.fromkeys(unbounded, "no finite estimate")
    entangled = [model.design.columns[j] for j in model.entangled]
    return estimates | dict.fromkeys(model.design.coefficient_names(entangled), "constant or collinear here")


def own_estimates(model: Model, errors: str) -> pd.DataFrame:
    """A line for each term and site, intercepts aside; where a site has no estimate, `note` says why.

    A site is a single cluster, so clustered errors are robust ones there.
    """
    design, dropped = model.design, set(model.recipe.dropped)
    if design.intercept or design.family.has_baseline:
        dropped |= set(np.flatnonzero(site_columns(design)).tolist())
    likelihood = model.likelihood.with_recipe(dropped=tuple(sorted(dropped)), variances=0)
    replies = likelihood.federation.ask(FitAlone(likelihood.recipe, errors != "classical").client).own
    columns = [design.columns[j] for j in model.recipe.kept[~intercepts(design)[model.recipe.kept]]]

    def line(term: str, site: str, rows: int | None, reply: Any, events: float | None) -> tuple[Any, ...]:
        own = reply if isinstance(reply, str) else reply[term]
        return site, term, rows, *((np.nan, np.nan, own) if isinstance(own, str) else (*own, "")), events

    taking_part = set(design.site_names)
    lines = [
        line(term, *own)
        for term in design.coefficient_names(columns)
        for own in replies
        if own.site in taking_part and own.rows != 0
    ]
    table = pd.DataFrame(lines, columns=["site", "term", "rows", "estimate", "std_error", "note", "events"])
    table = table.astype({"estimate": float, "std_error": float, "events": float})
    ends = inference.wald(table["estimate"], table["std_error"], None, 0.05)[["lower", "upper"]]
    last = ["events"] * has_events(design) + ["note"]
    return pd.concat([table.drop(columns=["note", "events"]), ends, table[last]], axis=1)


def heterogeneity(own: pd.DataFrame) -> pd.DataFrame:
    """For each term, over the sites that estimate it: Cochran's Q, I², and DerSimonian and Laird's τ²."""
    lines = {
        term: random_effects(table["estimate"].to_numpy(), table["std_error"].to_numpy())
        for term, table in own.groupby("term", sort=False)
    }
    table = pd.DataFrame(list(lines.values()), pd.Index(lines, name="term"), RandomEffects._fields)
    return table[["sites", "q", "p_value", "i_squared", "tau_squared"]]
