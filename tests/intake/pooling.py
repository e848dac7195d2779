"""Stacking the sites' designs, which only a test may do."""

import numpy as np
import pandas as pd
from scipy import sparse

from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study


def agreed(formula, data, site=None, **options):
    study = Study.of(formula, **options)
    federation = open_sites(data, site, study)
    return federation, agree(federation, study)


def stacked(formula, data, site=None, **options):
    """The design, its matrix on the user's scale, and the outcome."""
    federation, design = agreed(formula, data, site, **options)
    parts = [design.arrays(source) for source in federation.sources.values()]
    X = np.vstack([part.X.toarray() if sparse.issparse(part.X) else part.X for part in parts])
    raw = pd.DataFrame(X * design.scales + design.centres, columns=design.columns)
    return design, raw, np.concatenate([part.y for part in parts])


def least_squares(formula, data, site=None, **options):
    design, X, y = stacked(formula, data, site, **options)
    return dict(zip(design.columns, np.linalg.lstsq(X, y)[0], strict=True))


def patients(rows=120, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(30, 80, rows),
            "bmi": rng.normal(27, 4, rows).round(2),
            "arm": rng.choice(["drug", "placebo", "usual care"], rows),
            "stage": rng.integers(1, 5, rows),
            "town": rng.choice(["Genève", "Zürich"], rows),
        }
    )
    return frame.assign(y=(0.1 * frame.age + frame.stage + rng.normal(size=rows)).round(4))


def split(frame, *cuts):
    ends = [0, *cuts, len(frame)]
    return {f"s{i}": frame.iloc[ends[i] : ends[i + 1]] for i in range(len(ends) - 1)}
