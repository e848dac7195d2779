"""A fit as text to read and as a record for programs."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedkeel.tables.model import parameter_names
from fedkeel.tables.recipe import site_columns

if TYPE_CHECKING:
    from fedkeel.tables.result import Fit

TITLES = {
    "gaussian": "Linear regression (gaussian)",
    "binomial": "Logistic regression (binomial)",
    "poisson": "Poisson regression (poisson)",
    "multinomial": "Multinomial logistic regression (multinomial)",
    "cox": "Cox proportional hazards (cox)",
}
COUNTS = ("time", "at_risk", "events")
MOST_SITES = 20
"""The sites that a printed table lists; the saved tables and the record have them all."""


class Text(str):
    """A string that a prompt or a notebook shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def text(fit: Fit, with_cause: bool) -> Text:
    notes = [textwrap.fill(sentence, 110, subsequent_indent="  ") for sentence in fit.description]
    parts = [f"{TITLES[fit.family]}: {fit.formula}", _flow(fit), "\n".join(notes)]
    if fit.reached:
        measures = ", ".join(f"{name} {value:.5f}" for name, value in fit.statistics.items())
        parts += [_coefficients(fit), f"{measures[0].upper()}{measures[1:]}.", *_options(fit)]
    if fit.reached or with_cause:
        parts.append(textwrap.fill(fit.message if fit.reached else f"No fit. {fit.message}", 110))
    return Text("\n\n".join(filter(None, parts)))


def grid(header: list[str], lines: list[list[str]], words: tuple[int, ...] = (0,)) -> str:
    """Aligned columns; those in `words` to the left."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    words = tuple(place % len(header) for place in words)

    def aligned(line: list[str]) -> str:
        cells = (
            cell.ljust(widths[j]) if j in words else cell.rjust(widths[j]) for j, cell in enumerate(line)
        )
        return "  ".join(cells).rstrip()

    return "\n".join(map(aligned, [header, *lines]))


def number(value: float, decimals: int = 6) -> str:
    if math.isnan(value):
        return "-"
    fixed = abs(value) < 1e7 and (decimals == 2 or not 0 < abs(value) < 1e-3)
    return f"{value:.{decimals}f}" if fixed else f"{value:.{max(decimals - 2, 1)}e}"


def p_value(value: float) -> str:
    return "-" if math.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _flow(fit: Fit) -> str:
    flows = list(fit.design.sites)
    sites = f"{len(fit.sites)} site{'s' * (len(fit.sites) > 1)}"
    head = f"{fit.rows:,} of {fit.rows + fit.rows_dropped:,} rows used, at {sites}."
    if len(flows) > MOST_SITES:
        flows = sorted(
            (flow for flow in flows if flow.used < flow.read), key=lambda flow: flow.used - flow.read
        )
    lines = [[flow.site, f"{flow.read:,}", f"{flow.used:,}", _losses(flow)] for flow in flows[:MOST_SITES]]
    if rest := flows[MOST_SITES:]:
        read, used = sum(flow.read for flow in rest), sum(flow.used for flow in rest)
        lines.append([f"{len(rest)} more", f"{read:,}", f"{used:,}", f"{read - used:,}; see --json or --out"])
    return f"{head}\n{grid(['site', 'read', 'used', 'left out'], lines, (0, -1))}" if lines else head


def _losses(flow: Any) -> str:
    columns = ", ".join(f"{column} {count}" for column, count in dict(flow.missing_by).items() if count)
    causes = [
        f"{flow.filtered} by the filter" if flow.filtered else "",
        f"{flow.missing} incomplete ({columns})" if flow.missing else "",
        "set aside" if flow.set_aside else "",
    ]
    return "; ".join(filter(None, causes))


def _coefficients(fit: Fit) -> str:
    design, table, more = fit.design, fit.table(), ""
    sites = [name for name, own in zip(design.columns, site_columns(design), strict=True) if own]
    if len(sites) > MOST_SITES:
        table = table.drop(parameter_names(design, fit.family, sites), errors="ignore")
        more = f"\nThe {len(sites)} site intercepts are not shown; see --json or --out."
    columns = {"term": list(table.index), "estimate": [number(value) for value in table["estimate"]]}
    if "std_error" in table:
        columns["std. error"] = [number(value) for value in table["std_error"]]
        columns["z" if fit.df is None else "t"] = [number(value, 2) for value in table["statistic"]]
        columns["p"] = [p_value(value) for value in table["p_value"]]
    if fit.ratio_name:
        columns[fit.ratio_name] = [number(value, 4) for value in table["ratio"]]
    if "std_error" in table:
        ends = table[["ratio_lower", "ratio_upper"] if fit.ratio_name else ["lower", "upper"]].to_numpy()
        columns["95% interval"] = [f"{number(lower, 4)} to {number(upper, 4)}" for lower, upper in ends]
    return grid(list(columns), [list(line) for line in zip(*columns.values(), strict=True)]) + more


def frame_text(frame: pd.DataFrame, index: bool = True) -> str:
    def cell(name: str, value: Any) -> str:
        if isinstance(value, float):
            return (
                p_value(value) if name == "p_value" else f"{value:g}" if name in COUNTS else number(value, 4)
            )
        return str(value)

    frame = frame.reset_index() if index else frame
    lines = [[cell(*pair) for pair in line.items()] for line in frame.to_dict("records")]
    words = tuple(place for place, kind in enumerate(frame.dtypes) if kind.kind == "O")
    return grid([str(name).replace("_", " ") for name in frame.columns], lines, words)


def _options(fit: Fit) -> list[str]:
    parts = []
    if fit.comparison is not None:
        parts.append(textwrap.fill(str(fit.comparison), 110))
    if fit.by_site is not None and fit.heterogeneity is not None and len(fit.by_site):
        table = fit.heterogeneity
        if len(fit.sites) <= 6:
            own = fit.by_site.groupby("term", sort=False)["estimate"]
            lines = [[term, *(number(value, 4) for value in values)] for term, values in own]
            parts.append(
                f"Each site's own estimates (- where it has none)\n{grid(['term', *fit.sites], lines)}"
            )
        parts.append(f"Heterogeneity of the sites' own estimates\n{frame_text(table)}")
    if fit.hazards_test is not None:
        title = "Proportional hazards: score tests for a coefficient that changes with time"
        parts.append(f"{title}\n{frame_text(fit.hazards_test)}")
    if fit.curves is not None:
        parts.append(f"Kaplan-Meier survival\n{frame_text(fit.curves, index=False)}")
    if (validation := fit.validation) is not None:
        overall = validation.overall.to_frame("all sites").T.astype({"rows": int}).assign(note="")
        table = pd.concat([validation.by_site, overall]) if len(fit.sites) <= MOST_SITES else overall
        parts.append(f"Each site predicted by a fit without it\n{frame_text(table.rename_axis('site'))}")
        if validation.calibration is not None:
            parts.append(
                f"Calibration of those predictions\n{frame_text(validation.calibration, index=False)}"
            )
    return parts


def frames(fit: Fit) -> dict[str, pd.DataFrame | None]:
    """The tables beside the coefficients, by name, each with its labels in columns."""

    def labelled(frame: pd.DataFrame | None) -> pd.DataFrame | None:
        return None if frame is None else frame.reset_index()

    flow = [
        {name: getattr(site, name) for name in ("site", "read", "filtered", "missing", "used", "set_aside")}
        | {"left_out": _losses(site)}
        for site in fit.design.sites
    ]
    return {
        "flow": pd.DataFrame(flow),
        "by_site": fit.by_site,
        "heterogeneity": labelled(fit.heterogeneity),
        "hazards_test": labelled(fit.hazards_test),
        "curves": fit.curves,
        "validation_by_site": fit.validation and labelled(fit.validation.by_site),
        "calibration": fit.validation and fit.validation.calibration,
    }


def record(fit: Fit) -> dict[str, Any]:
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
        "intervals": dict(
            zip(
                column("lower"),
                zip(column("lower").values(), column("upper").values(), strict=True),
                strict=True,
            )
        ),
        "errors": fit.errors,
        "l2": fit.l2,
        **{name.lower().replace("-", "_"): value for name, value in fit.statistics.items()},
        "collinear": fit.collinear,
        "unbounded": fit.unbounded,
        "notes": fit.description,
        "method": fit.method,
        "engine": fit.engine,
        "sites": len(fit.sites),
        "excluded_sites": fit.excluded_sites,
        "rows": fit.rows,
        "rows_dropped": fit.rows_dropped,
        **{name: getattr(fit.ledger, name) for name in ("exchanges", "bytes_up", "bytes_down")},
        **{name: frame.to_dict("records") for name, frame in frames(fit).items() if frame is not None},
    }
    if not fit.reached:
        content["last_iterate"] = fit.last_params.to_dict()
    if fit.validation is not None:
        content["validation"] = fit.validation.overall.to_dict()
    if fit.comparison is not None:
        content["likelihood_ratio"] = fit.comparison._asdict()
    return plain(content)


def plain(value: Any) -> Any:
    """`value` in JSON's own types, which have no NaN or infinity."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
