"""The page of a fit."""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fedkeel.report.pages.estimates import add_effect, add_terms, what_was_fitted
from fedkeel.report.pages.mixed import add_random_effects
from fedkeel.report.pages.page import Page, cell, worded
from fedkeel.report.pages.run import add_run, bill
from fedkeel.report.pages.validation import add_validation
from fedkeel.report.plots.forest import MOST_PANELS, plot_forest, shown_sites, shown_terms
from fedkeel.report.plots.style import MOST_NAMED
from fedkeel.report.plots.survival import plot_survival
from fedkeel.tables.results.as_data import frames
from fedkeel.tables.text import p_value

if TYPE_CHECKING:
    from fedkeel.tables.analyses.curves import Curves
    from fedkeel.tables.results.result import Fit

HEADER = {"p value": "p", "i squared": "I²", "tau squared": "τ²", "q": "Cochran's Q", "chi square": "χ²"}
HEADER |= {"auc": "AUC", "c index": "C-index", "brier": "Brier", "rmse": "RMSE", "std error": "std. error"}


def fit_report(fit: Fit, path: str | PathLike[str]) -> Path:
    """Write the page of a fit. One that did not reach the pooled answer shows the cause, and no estimate."""
    return fit_page(fit).write(path)


def fit_page(fit: Fit, convergence: bool = True) -> Page:
    sites = f"{len(fit.sites):,} site{'s' * (len(fit.sites) > 1)}"
    reached = f"The fit reached the answer that pooling the {fit.rows:,} rows of {sites} would give."
    if fit.imputations:
        reached = f"The fits of {fit.imputations} imputations of the {fit.rows:,} rows of {sites} are pooled."
    if privacy := fit.privacy:
        kind = "A simulation of a private estimate" if privacy["simulated"] else "A private estimate"
        stated = f"ε = {privacy['epsilon']:.3g} and δ = {privacy['delta']:g} for each row"
        reached = f"{kind}, with {stated}. It differs from the pooled answer by its noise."
    verdict = reached if fit.reached else f"No fit. {fit.message}"
    verdict += " But see the caution below." * bool(fit.cautions)
    page = Page(fit.design.title, fit.formula, verdict, "good" if fit.reached and not fit.cautions else "bad")
    page.statements(what_was_fitted(fit), sentences=False)
    page.notes(fit.cautions, "cautions")
    if fit.reached:
        add_effect(page, fit)
        add_terms(page, fit)
        add_random_effects(page, fit)
        _sites(page, fit)
        _survival(page, fit)
        _validation(page, fit)
    _flow(page, fit)
    page.heading("Method", "What a reader must know of the fit, and what it cost.")
    page.notes([sentence for sentence in fit.description if sentence not in fit.cautions])
    measures = {name[0].upper() + name[1:]: cell(value, 7) for name, value in fit.statistics.items()}
    costs = {name: value for name, value in bill(fit.ledger).items() if value}
    page.facts({**(measures if fit.reached else {}), "Optimiser": fit.method, **costs})
    # Least squares takes one round, and has no path to show.
    if convergence and fit.run is not None and not (fit.reached and fit.run.rounds == 1):
        add_run(page, fit.run, diagnostics=not (fit.reached and fit.run.method.adaptive))
    return page


def _table(page: Page, frame: pd.DataFrame, caption: str = "", folded: bool = False) -> None:
    frame = frame.assign(p_value=frame["p_value"].map(p_value)) if "p_value" in frame else frame
    frame = frame.drop(columns="note") if "note" in frame and not frame["note"].any() else frame
    page.table(worded(frame).rename(columns=HEADER), caption, folded)


def _sites(page: Page, fit: Fit) -> None:
    if fit.by_site is None or fit.heterogeneity is None or fit.by_site.empty:
        return
    page.heading("Each site's own estimate", "Fitted at the site, on its rows alone.")
    if fit.by_site["estimate"].notna().any():
        caption = "Sites are blue and the pooled fit orange, with 95% intervals; very wide ones are cut off. "
        if len(shown_sites(fit.by_site)) > MOST_NAMED:
            caption += (
                "The sites that can estimate a term are ranked by their estimate; the table below names all. "
            )
        if (count := len(shown_terms(fit))) > MOST_PANELS:
            caption += f"These are the first {MOST_PANELS} of {count:,} terms. "
        compared = fit.heterogeneity["i_squared"].notna().any()
        caption += "I² is the share of the sites' spread that is beyond chance." if compared else ""
        page.figure(plot_forest(fit), caption)
    if fit.heterogeneity["i_squared"].notna().any():
        shares = fit.heterogeneity["i_squared"].map("{:.0%}".format, na_action="ignore")
        _table(
            page, fit.heterogeneity.assign(i_squared=shares).reset_index(), "Heterogeneity between the sites."
        )
    # A line a site, not a line a site and term, so that hundreds of sites fit.
    own = fit.by_site[fit.by_site["term"].isin(fit.heterogeneity.index[:MOST_PANELS])]
    values = [
        row.note or f"{cell(row.estimate, 3)}\xa0({cell(row.std_error, 2)})" for row in own.itertuples()
    ]
    wide = own.assign(value=values).pivot(index="site", columns="term", values="value")
    wide = wide.loc[own["site"].unique(), own["term"].unique()].reset_index(allow_duplicates=True)
    which = f", for the first {MOST_PANELS} terms" if len(fit.heterogeneity) > MOST_PANELS else ""
    page.table(wide, f"Each site's coefficient and standard error, or why it has none{which}", folded=True)


def add_curves(page: Page, curves: Curves) -> None:
    page.figure(plot_survival(curves), "With 95% intervals, up to the last time asked for.")
    if curves.medians is not None:
        _table(page, curves.medians.reset_index(), "Median survival and its 95% interval, where reached.")
    if curves.log_rank is not None:
        _table(page, curves.log_rank.reset_index(), "Log-rank tests between the groups.")
    _table(
        page, curves.table.drop(columns="note", errors="ignore"), "The curves at the times asked for", True
    )


def _survival(page: Page, fit: Fit) -> None:
    if (curves := fit.survival_curves) is not None:
        page.heading("Survival", f"{curves.title}, over all sites.")
        add_curves(page, curves)
    if (baseline := fit.baseline_hazard) is not None:
        page.heading("Absolute risk", "A patient's risk is 1 − exp(−baseline hazard × relative hazard).")
        table = baseline if fit.design.strata else baseline.drop(columns="stratum")
        _table(page, table, "The cumulative baseline hazard", folded=len(table) > MOST_NAMED)
    if fit.hazards_test is not None:
        page.heading("Proportional hazards", "A small p speaks for a coefficient that changes with time.")
        _table(page, fit.hazards_test.reset_index())


def _validation(page: Page, fit: Fit) -> None:
    if (validation := fit.validation) is None:
        return
    page.heading("Validation", "Each site is predicted by a fit without it, and sends back sums.")
    add_validation(page, validation)


def _flow(page: Page, fit: Fit) -> None:
    if (flow := frames(fit)["flow"]) is None:
        return
    total = flow.sum(numeric_only=True).to_frame().T.assign(site="All sites", left_out="")
    flow = pd.concat([total, flow] if len(flow) > 1 else [flow])
    flow = flow[["site", "read", "filtered", "missing", "used", "left_out"]]
    page.heading("Rows", "What each site read, and what became of it.")
    header = {"filtered": "filtered out", "missing": "incomplete", "left_out": "note"}
    _table(page, flow.rename(columns=header))
