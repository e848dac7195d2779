"""Confidence intervals for predictions, by the delta method on the scale of the link."""

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.design import NewRows
from fedkeel.tables.fitting import inference
from fedkeel.tables.fitting.links import link_of
from fedkeel.tables.prediction import predict
from fedkeel.tables.results.estimates import Estimates

NUDGE = 1e-4
"""In standard errors of a coefficient."""
ROWS_AT_ONCE = 20_000


@np.errstate(all="ignore")
def intervals(fit: Estimates, rows: NewRows, alpha: float) -> np.ndarray:
    """The lower and upper ends, each in the shape of the predictions. They are for a mean."""
    design = fit.design
    if fit.covariance is None:
        raise InputError(
            "this fit has no standard errors, being penalised or too wide; so it has no intervals"
        )
    names = pd.Index(design.parameter_names(design.columns))
    params, places = fit.params.reindex(names, fill_value=0.0).to_numpy(), names.get_indexer(fit.params.index)
    link, inverse, _ = link_of(design)
    errors = np.sqrt(np.diag(fit.covariance))
    errors = np.where(errors > 0, errors, 1)
    nudges = np.zeros((len(places), len(params)))
    nudges[np.arange(len(places)), places] = NUDGE * errors
    parts = []
    for start in range(0, max(rows.X.shape[0], 1), ROWS_AT_ONCE):
        cut = slice(start, start + ROWS_AT_ONCE)
        some = rows._replace(X=rows.X[cut], offset=None if rows.offset is None else rows.offset[cut])
        centre = link(predict(design, params, some))
        moved = [
            link(predict(design, params + h, some)) - link(predict(design, params - h, some)) for h in nudges
        ]
        mixes = np.reshape(moved, (len(nudges), centre.size)).T / (2 * NUDGE * errors)
        estimate, error = pd.Series(centre.ravel()), pd.Series(fit.uncertainty.errors(mixes))
        table = inference.wald(estimate, error, fit.uncertainty.degrees(mixes), alpha)
        parts.append(inverse(table[["lower", "upper"]].to_numpy().T).reshape(2, *centre.shape))
    return np.concatenate(parts, axis=1)
