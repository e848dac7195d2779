"""A fit on disk: `model.json`, and its tables as CSV."""

from __future__ import annotations

import contextlib
import json
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from fedkeel import storage
from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.tables.design import Design
from fedkeel.tables.export import plain, write_csv
from fedkeel.tables.fitting.model import parameter_names
from fedkeel.tables.results.as_data import frames
from fedkeel.tables.results.result import Fit
from fedkeel.tables.study import FAMILIES

FORMAT, VERSION, FILE = "fedkeel model", 2, "model.json"
TABLES = (
    *("coefficients", "history", "flow", "by_site", "heterogeneity"),
    *("hazards_test", "curves", "validation_by_site", "calibration"),
)
_AS_THEY_ARE = (
    *("family", "l2", "status", "message", "description", "method", "engine"),
    *("errors", "df", "collinear", "unbounded", "excluded_sites"),
)


def save(fit: Fit, folder: str | PathLike[str]) -> None:
    folder = Path(folder)
    earlier = check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tables = {
        "coefficients": fit.table().reset_index() if fit.reached else None,
        "history": fit.history,
        **frames(fit),
    }
    content = {
        "format": FORMAT,
        "version": VERSION,
        **{name: getattr(fit, name) for name in _AS_THEY_ARE},
        "coefficients": fit.params.to_dict() if fit.reached else {},
        "covariance": None if fit.covariance is None else fit.covariance.to_numpy(),
        "statistics": fit.statistics,
        "ledger": fit.ledger._asdict(),
        "tables": [name for name, table in tables.items() if table is not None],
        "design": fit.design.to_dict(),
    }
    # No file is replaced until all are written, so a full disk leaves the earlier fit whole.
    with contextlib.ExitStack() as drafts:
        model = drafts.enter_context(storage.replacing(folder / FILE))
        model.write(json.dumps(plain(content), ensure_ascii=False, indent=1).encode())
        model.flush()
        for name, table in tables.items():
            if table is not None:
                write_csv(table, drafts.enter_context(storage.replacing(folder / f"{name}.csv")))
    for name, table in tables.items():
        if table is None and name in earlier:  # it would pass for this fit's
            (folder / f"{name}.csv").unlink(missing_ok=True)


def check_folder(folder: Path) -> list[str]:
    """Refuse a place where saving a fit could destroy something else. Returns an earlier fit's tables."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder to save the fit in")
    earlier = _read(folder / FILE).get("tables", []) if (folder / FILE).exists() else []
    for name in TABLES:
        if name not in earlier and (path := folder / f"{name}.csv").exists():
            raise InputError(
                f"{path} is no part of a saved fit, and saving could replace it; give another folder"
            )
    return earlier


def _read(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged, or no fedkeel model ({error}); give another folder") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"{path} is not a fedkeel model; give another folder")
    return content


def load(folder: str | PathLike[str]) -> Fit:
    """The model that `Fit.save` or `fedkeel fit --out` wrote to `folder`. Loading runs no code."""
    path = Path(folder) / FILE if Path(folder).is_dir() else Path(folder)
    if not path.is_file():
        raise InputError(f"there is no saved model at {path}; make one with fedkeel fit --out")
    content = _read(path)
    if content.get("version") not in range(1, VERSION + 1):
        raise InputError(
            f"{path} has format version {content.get('version')}, and this fedkeel reads up to "
            f"version {VERSION}; upgrade fedkeel, or fit again"
        )
    try:
        if content["version"] == 1:
            content["design"]["study"]["format_1"] = True
        return _fit(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}); fit again") from None


def _fit(content: dict) -> Fit:
    design, family = Design.from_dict(content["design"]), content["family"]
    params, covariance = pd.Series(content["coefficients"], dtype=float), content["covariance"]
    if family not in FAMILIES:
        raise ValueError(f"no family is called {family!r}")
    if content["status"] == "converged":
        kept = [column for column in design.columns if column not in content["collinear"]]
        if list(params.index) != parameter_names(design, family, kept) or not np.isfinite(params).all():
            raise ValueError("its coefficients are not those of its design")
    return Fit(
        **{name: content[name] for name in _AS_THEY_ARE},
        design=design,
        last_params=params,
        covariance=covariance and pd.DataFrame(covariance, params.index, params.index, dtype=float),
        statistics={
            name: np.nan if value is None else value for name, value in content["statistics"].items()
        },
        ledger=Ledger(**content["ledger"]),
    )
