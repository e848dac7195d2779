"""The page of one run, and the sections on a run that other pages share."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fedkeel.report.pages.page import Page, cell, worded
from fedkeel.report.plots.run import (
    SETS,
    plot_convergence,
    plot_diagnostics,
    plot_scores,
    score_names,
    shown_diagnostics,
)
from fedkeel.report.plots.style import LARGEST

if TYPE_CHECKING:
    from fedkeel.driver.result import Result
    from fedkeel.exchange.ledger import Ledger
    from fedkeel.privacy.statement import Statement

NOT_PRIVATE = ("Rows", "Pooled loss", "Gradient evaluations")


def size(count: float) -> str:
    """A number of bytes in words."""
    units = ["B", "kB", "MB", "GB", "TB"]
    power = min((len(f"{count:.0f}") - 1) // 3, len(units) - 1)
    return f"{count / 1000**power:.4g} {units[power]}"


def bill(ledger: Ledger) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "Exchanges": ledger.exchanges,
        "Gradient evaluations": ledger.gradient_evaluations,
    }
    if ledger.hessian_evaluations:
        facts["Hessian evaluations"] = ledger.hessian_evaluations
    return facts | {"Sent by the sites": size(ledger.bytes_up), "Sent to the sites": size(ledger.bytes_down)}


def add_run(page: Page, result: Result, diagnostics: bool = True) -> None:
    """Convergence and diagnostics, if the run took a round."""
    if not result.rounds:
        return
    page.heading("Convergence", f"{result.label}. {result.message}")
    caption = "This run alone, against communication and against computation in single rows' gradients."
    if (result.history["loss"].abs() > LARGEST).any():
        caption += f" Values beyond {LARGEST:g} are not drawn."
    page.figure(plot_convergence(result), caption)
    if diagnostics and shown_diagnostics(result.history):
        page.heading("Diagnostics")
        caption = "Measured in each round. A cosine near −1 means that the server undoes its last move."
        if "smoothness" in result.history:
            caption += " A secant is what one move showed of a curvature, and never a bound."
        page.figure(plot_diagnostics(result), caption)


def add_privacy(page: Page, privacy: Statement) -> None:
    page.heading("Privacy", str(privacy))
    noise = {"Noise multiplier": privacy.noise_multiplier, "Sampling rate": privacy.sampling_rate}
    page.facts({"Epsilon": privacy.epsilon, "Delta": f"{privacy.delta:g}", "Unit": privacy.unit, **noise})


def run_report(result: Result, path: str | PathLike[str]) -> Path:
    """Write the page of a run: its held-out scores, convergence, diagnostics and sites."""
    return run_page(result).write(path)


def run_page(result: Result) -> Page:
    problem, history = result.problem, result.history
    last, names = history.iloc[-1], score_names(history)
    rows = [rows for rows in SETS if f"{rows}_loss" in history]
    verdict = result.message
    if rows and result.status != "diverged":
        scores = ", ".join(f"{name} {cell(last[f'{rows[-1]}_{name}'])}" for name in names[::-1])
        verdict = f"After {result.ledger.exchanges:,} exchanges: {rows[-1]} {scores}. {verdict}"
    page = Page("Training run", result.label, verdict, "bad" if result.status == "diverged" else "neutral")
    sizes = {"Sites": len(problem), "Rows": int(problem.rows.sum()), "Parameters": problem.start.size}
    facts = {**sizes, "Rounds": result.rounds, "Pooled loss": last["loss"], **bill(result.ledger)}
    page.facts({name: value for name, value in facts.items() if not (result.privacy and name in NOT_PRIVATE)})
    if result.privacy:
        add_privacy(page, result.privacy)

    counted = problem.sizes_known and not result.privacy
    sites = pd.DataFrame({"rows": problem.rows} if counted else {}, pd.Index(problem.names, name="site"))
    if names:
        page.heading("Held-out scores")
        columns = [name for name in history if name.partition("_")[0] in SETS]
        page.figure(
            plot_scores(result), "Solid lines are over all held-out rows, and dotted ones the worst client's."
        )
        by_client: dict[str, dict[str, float]] = {}
        for name in (name for name in columns if name.endswith("]")):
            score, _, client = name[:-1].partition("[")
            by_client.setdefault(score, {})[client] = last[name]
        sites = pd.concat([sites, pd.DataFrame(by_client)], axis=1).rename_axis("site")
        sites = sites.astype({"rows": "Int64"} if counted else {})
        lines = [
            {
                "rows": part,
                "score": name,
                "all clients": last[column],
                "worst client": last.get(f"{column}_worst"),
            }
            for part in rows
            for name in names
            for column in [f"{part}_{name}"]
        ]
        page.table(worded(pd.DataFrame(lines)), "At the end of the run.")
    if not result.privacy:  # it has no loss, and its moves are mostly noise
        add_run(page, result)
    page.heading("Sites")
    page.table(worded(sites.reset_index()))
    return page
