"""The random effects' part in a prediction: none, their whole distribution, or a known group's own."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.design import Design, NewRows
from fedkeel.tables.mixed.quadrature import hermite
from fedkeel.tables.mixed.variances import Variances
from fedkeel.tables.random_effects import Layout
from fedkeel.tables.site.groups import group_labels
from fedkeel.tables.site.keys import key_of, told_apart
from fedkeel.values import check_choice

GROUPS = ("typical", "average", "own")
POINTS = 40

Mixture = list[tuple[float, np.ndarray]]
"""Weights, each with a shift of every row's predictor."""


def normal(spread: np.ndarray) -> Mixture:
    """Shifts with these standard deviations."""
    return [(weight, node * spread) for node, weight in zip(*hermite(POINTS), strict=True)]


def over_new_groups(design: Design, X: np.ndarray, params: np.ndarray) -> Mixture:
    """From a fit's own parameters, which end with those of Λ. A linear mean needs no shifts."""
    if design.random is None or design.family.least_squares:
        return [(1.0, np.zeros(X.shape[0]))]
    layout = Layout.of(design)
    return normal(np.linalg.norm(layout.plain(X) @ layout.mixing @ layout.factor(params), axis=1))


def over_groups(
    design: Design, variances: Variances | None, effects: pd.DataFrame | None, rows: NewRows, group: str
) -> Mixture:
    check_choice("group", group, GROUPS)
    if group == "typical":
        return [(1.0, np.zeros(rows.X.shape[0]))]
    if variances is None:
        raise InputError(f"--group {group} is for a model with random effects, such as (1 | site)")
    if group == "own":
        return [(1.0, _own_shift(design, effects, rows))]
    columns = Layout.of(design).plain(rows.X)
    return normal(np.sqrt(np.abs(np.einsum("ij,ij->i", columns @ variances.covariance, columns))))


def _own_shift(design: Design, effects: pd.DataFrame | None, rows: NewRows) -> np.ndarray:
    """It is zero for a group that the model has not seen."""
    if effects is None:
        raise InputError("this model holds no group's own effects; fit it again with --by-site")
    assert design.random is not None
    layout, table = Layout.of(design), rows.rows.table
    site = design.site_column or "site"
    columns = tuple(
        site if name == "site" and not table.has(name) else name for name in design.random.columns
    )
    if "site" in columns and not table.has("site") and table.name not in design.site_names:
        raise table.sheet.fault("the groups' own effects need a column site, or a file named after its site")
    labels = group_labels(replace(design.random, columns=columns), rows.rows)
    apart = told_apart(list(effects["group"].unique()))
    known = effects.assign(group=[key_of(label, apart=apart) for label in effects["group"]])
    wide = known.pivot_table("estimate", "group", "term").reindex(columns=layout.names)
    own = wide.reindex([key_of(label, apart=apart) for label in labels]).fillna(0).to_numpy(float)
    return (layout.plain(rows.X) * own).sum(axis=1)
