"""A fit on disk: `model.json`, and its tables as CSV."""

from __future__ import annotations

import contextlib
import json
from os import PathLike
from pathlib import Path

from fedkeel import storage
from fedkeel.errors import InputError
from fedkeel.tables.export import plain, write_csv
from fedkeel.tables.results.as_data import frames
from fedkeel.tables.results.estimates import Estimates

FORMAT, VERSION, FILE = "fedkeel model", 2, "model.json"
TABLES = (
    *("coefficients", "history", "flow", "random", "random_effects", "by_site", "heterogeneity"),
    *("effect", "balance", "treatment_model", "wald"),
    *("hazards_test", "curves", "validation_by_site", "validation_overall", "calibration", "comparison"),
    *("validation_across_sites", "medians", "log_rank", "baseline_hazard"),
)
AS_THEY_ARE = (
    *("family", "l2", "status", "message", "description", "method", "engine"),
    *("errors", "df", "collinear", "unbounded", "excluded_sites", "secure_sums", "refused", "privacy"),
)


def save(fit: Estimates, folder: str | PathLike[str]) -> None:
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
        **{name: getattr(fit, name) for name in AS_THEY_ARE},
        "coefficients": fit.params.to_dict() if fit.reached else {},
        "covariance": None if fit.covariance is None else fit.covariance.to_numpy(),
        "baseline_hazard": None if fit.baseline_hazard is None else fit.baseline_hazard.to_dict("list"),
        "between": None if fit.between is None else fit.between.to_numpy(),
        "imputations": fit.imputations,
        "imputed": fit.imputed,
        "statistics": fit.statistics,
        "random": fit.random and fit.random.to_dict(),
        "random_effects": None if fit.random_effects is None else fit.random_effects.to_dict("list"),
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
    for name in TABLES:
        if tables.get(name) is None and name in earlier:  # it would pass for this fit's
            (folder / f"{name}.csv").unlink(missing_ok=True)


def check_folder(folder: Path) -> list[str]:
    """Refuse a place where saving a fit could destroy something else. Returns an earlier fit's tables."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; give a folder to save the fit in")
    earlier = read_model(folder / FILE).get("tables", []) if (folder / FILE).exists() else []
    for name in TABLES:
        if name not in earlier and (path := folder / f"{name}.csv").exists():
            raise InputError(
                f"{path} is no part of a saved fit, and saving could replace it; give another folder"
            )
    return earlier


def read_model(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged, or no fedkeel model ({error}); give another folder") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"{path} is not a fedkeel model; give another folder")
    return content
