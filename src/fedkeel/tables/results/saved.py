"""`fk.load`: a saved fit, in any format that was released."""

from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.tables.design import Design
from fedkeel.tables.mixed.variances import Variances
from fedkeel.tables.results.folder import AS_THEY_ARE, FILE, VERSION, read_model
from fedkeel.tables.results.result import Fit


def load(folder: str | PathLike[str]) -> Fit:
    """The model that `Fit.save` or `fedkeel fit --out` wrote to `folder`. Loading runs no code."""
    path = Path(folder) / FILE if Path(folder).is_dir() else Path(folder)
    if not path.is_file():
        raise InputError(f"there is no saved model at {path}; make one with fedkeel fit --out")
    content = read_model(path)
    if content.get("version") not in range(1, VERSION + 1):
        raise InputError(
            f"{path} has format version {content.get('version')}, and this fedkeel reads up to "
            f"version {VERSION}; upgrade fedkeel, or fit again"
        )
    try:
        if content["version"] == 1:
            content["design"]["study"]["format_1"] = True
            content |= {"secure_sums": False, "refused": {}, "privacy": None}
        return _fit(content)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}); fit again") from None


def _fit(content: dict) -> Fit:
    design, family = Design.from_dict(content["design"]), content["family"]
    params, covariance = pd.Series(content["coefficients"], dtype=float), content["covariance"]
    if family != design.family.name:
        raise ValueError(f"the family of its design is not {family!r}")
    if content["status"] == "converged":
        kept = [column for column in design.columns if column not in content["collinear"]]
        if list(params.index) != design.parameter_names(kept) or not np.isfinite(params).all():
            raise ValueError("its coefficients are not those of its design")
    baseline = content.get("baseline_hazard")
    return Fit(
        **{name: content[name] for name in AS_THEY_ARE},
        design=design,
        last_params=params,
        baseline_hazard=baseline and pd.DataFrame(baseline).astype({"hazard": float}),
        covariance=covariance and pd.DataFrame(covariance, params.index, params.index, dtype=float),
        between=content.get("between") and pd.DataFrame(content["between"], params.index, params.index),
        imputations=content.get("imputations", 0),
        imputed=content.get("imputed", {}),
        statistics={
            name: np.nan if value is None else value for name, value in content["statistics"].items()
        },
        random=Variances.from_dict(content["random"]) if design.random and content["random"] else None,
        random_effects=pd.DataFrame(own) if (own := content.get("random_effects")) else None,
        ledger=Ledger(**content["ledger"]),
    )
