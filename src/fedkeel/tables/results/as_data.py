"""A fit for programs: its tables, and one JSON object."""

from __future__ import annotations

from typing import Any

import pandas as pd

from fedkeel.tables.analyses.nested import WaldComparison
from fedkeel.tables.export import plain
from fedkeel.tables.results.contrasts import term_tests
from fedkeel.tables.results.estimates import Estimates


def frames(fit: Estimates) -> dict[str, pd.DataFrame | None]:
    """The tables beside the coefficients, by name, each with its labels in columns."""

    def labelled(frame: pd.DataFrame | None) -> pd.DataFrame | None:
        return None if frame is None else frame.reset_index()

    fields = ("site", "read", "filtered", "missing", "withheld", "used", "set_aside", "left_out")
    flow = [{name: getattr(site, name) for name in fields} for site in fit.design.sites]
    return {
        "flow": None if fit.privacy else pd.DataFrame(flow),
        "effect": fit.standardised and fit.standardised.table().rename_axis("measure").reset_index(),
        "balance": labelled(fit.balance),
        "treatment_model": fit.propensity and labelled(fit.propensity.coefficients),
        "wald": labelled(term_tests(fit)) if fit.reached and fit.covariance is not None else None,
        "random": fit.random and labelled(fit.random.table()),
        "random_effects": fit.random_effects,
        "by_site": fit.by_site,
        "heterogeneity": labelled(fit.heterogeneity),
        "hazards_test": labelled(fit.hazards_test),
        "curves": fit.curves,
        "medians": labelled(fit.medians),
        "log_rank": labelled(fit.log_rank),
        "baseline_hazard": fit.baseline_hazard,
        **(fit.validation.frames() if fit.validation else {}),
        "comparison": fit.comparison
        and pd.DataFrame([{"test": fit.comparison.test, **fit.comparison._asdict()}]),
    }


def record(fit: Estimates) -> dict[str, Any]:
    """Without the pooled answer, `coefficients` is empty and `last_iterate` says where the method stopped."""
    table = fit.table() if fit.reached else pd.DataFrame()

    def column(name: str) -> dict[str, Any]:
        return table[name].to_dict() if name in table else {}

    content = {
        "formula": fit.formula,
        "family": fit.family,
        "event": fit.design.outcome.event,
        "status": fit.status,
        "message": fit.message,
        "coefficients": column("estimate"),
        "std_errors": column("std_error"),
        "p_values": column("p_value"),
        "intervals": {name: (lower, table["upper"][name]) for name, lower in column("lower").items()},
        "errors": fit.errors,
        "l2": fit.l2,
        "imputations": fit.imputations,
        "imputed": fit.imputed,
        "estimand": fit.propensity and fit.propensity.estimand,
        **{name.lower().replace("-", "_"): value for name, value in fit.statistics.items()},
        "collinear": fit.collinear,
        "unbounded": fit.unbounded,
        "notes": fit.description,
        "cautions": fit.cautions,
        "method": fit.method,
        "engine": fit.engine,
        "secure_sums": fit.secure_sums,
        "epsilon": fit.epsilon,
        "privacy": fit.privacy,
        "refused": fit.refused,
        "sites": len(fit.sites),
        "excluded_sites": fit.excluded_sites,
        "rows": fit.rows,
        "rows_dropped": None if fit.privacy else fit.rows_dropped,
        "rows_withheld": fit.design.rows_withheld,
        **{name: getattr(fit.ledger, name) for name in ("exchanges", "bytes_up", "bytes_down")},
        **{name: frame.to_dict("records") for name, frame in frames(fit).items() if frame is not None},
    }
    if fit.random is not None:
        content |= {"random_sd": fit.random_sd.to_dict(), "groups": fit.random.groups, "df": column("df")}
    if not fit.reached:
        content["last_iterate"] = fit.last_params.to_dict()
    if fit.validation is not None:
        content["validation"] = fit.validation.overall.to_dict()
    if fit.comparison is not None:
        content["wald_test" if isinstance(fit.comparison, WaldComparison) else "likelihood_ratio"] = (
            fit.comparison._asdict()
        )
    return plain(content)
