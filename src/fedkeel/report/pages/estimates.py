"""The results of a fit as a paper gives them: what was fitted, the effect, and the terms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pandas as pd

from fedkeel.report.pages.page import Page, cell, worded
from fedkeel.report.plots import estimates as plots
from fedkeel.report.plots.estimates import count_title, counted, with_interval, written
from fedkeel.tables.fitting.recipe import site_terms
from fedkeel.tables.flow import listing
from fedkeel.tables.results.result import Fit
from fedkeel.tables.results.summary import effect_title
from fedkeel.tables.results.terms import curves, term_lines
from fedkeel.tables.text import p_value

ERRORS = {"classical": "from the model", "robust": "robust (sandwich)", "cluster": "clustered by site"}


def what_was_fitted(fit: Fit) -> list[tuple[str, str]]:
    """Every choice that the formula does not show, so that two pages of one formula can be told apart."""
    design, study, outcome = fit.design, fit.design.study, fit.design.outcome
    events = (
        ""
        if fit.tallies is None or "events" not in fit.tallies
        else f"{fit.tallies['events'].iloc[0]:,.0f} events"
    )
    weighted = " under the weights" * bool(events and (fit.propensity or study.weights))
    sites = f"{len(fit.sites):,} site{'s' * (len(fit.sites) > 1)}"
    used = f"{fit.rows:,} of {fit.rows + fit.rows_dropped:,} rows at {sites}"
    used = f"about {fit.rows:,} rows at {sites}" if fit.privacy else used
    where = study.where and f"where {study.where[:200]}{'…' * (len(study.where) > 200)}"
    if design.random:
        between = f"random effects of {design.random.name}"
    elif site_terms(design):
        between = "each has its own intercept, so patients are compared within a site"
    elif design.family.has_baseline:
        shared = any("share one baseline" in sentence for sentence in fit.description)
        between = "one baseline hazard for all" if shared else "each has its own baseline hazard"
    else:
        between = "pooled, with no term for their differences" * (len(fit.sites) > 1)
    missing = [
        fit.imputed and f"{listing(list(fit.imputed), 12)} imputed {fit.imputations} times",
        study.missing_as_level and f"a level of {listing(study.missing_as_level)}",
        (dropped := sum(flow.missing for flow in design.sites))
        and f"{dropped:,} incomplete row{'s' * (dropped > 1)} left out",
    ]
    weights = [
        study.weights,
        fit.propensity and f"propensity ({fit.propensity.estimand}), from {fit.propensity.formula}",
    ]
    method = [
        study.firth and "Firth's correction",
        fit.l2 and f"a ridge penalty of {fit.l2:g}",
        fit.covariance is not None and f"standard errors {ERRORS[fit.errors]}",
        fit.privacy and "allowing for the privacy noise",
        fit.propensity and "allowing for the estimated weights",
        fit.imputations and "pooled by Rubin's rules",
    ]
    rules = [*map(str, study.rules), *(f"--rename {old}={new}" for old, new in study.rename)]
    parts: dict[str, Sequence[object]] = {
        "Outcome": [outcome.name + (f" = {outcome.event}" if outcome.event else ""), events + weighted],
        "Patients": [used, where, fit.excluded_sites and f"without {listing(fit.excluded_sites)}"],
        "Sites": [between],
        "Missing values": missing,
        "Weights": weights,
        "Estimation": method,
        "Preparation": [listing(rules, 8)],
    }
    return [(label, "; ".join(map(str, filter(None, texts)))) for label, texts in parts.items() if any(texts)]


def add_effect(page: Page, fit: Fit) -> None:
    if (effect := fit.effect) is not None:
        page.heading("Effect", f"{effect_title(fit)}: the mean prediction, had they all had each value.")
        # Means and their differences share their digits, which the narrowest interval decides.
        ratios = effect.index.str.match(r"(.*: )?ratio( for |$)")
        width = (effect["upper"] - effect["lower"])[~ratios].min() / 3
        texts = [
            with_interval(line.estimate, line.lower, line.upper, ratio, None if ratio else width)
            for line, ratio in zip(effect.itertuples(), ratios, strict=True)
        ]
        shown = {
            "estimate (95% CI)": texts,
            "std. error": effect["std_error"],
            "p": effect["p_value"].map(_p),
        }
        page.table(pd.DataFrame(shown).reset_index())
    if (weights := fit.propensity) is not None and len(weights.balance):
        page.heading(
            "Balance", "Weights can balance only what was measured, and put in the model of treatment."
        )
        page.figure(
            plots.plot_balance(fit), "Differences within the shaded band are usually taken as negligible."
        )
        page.table(
            worded(weights.balance.round(4).reset_index()),
            "The arms' means, before and after weighting",
            True,
        )


def add_terms(page: Page, fit: Fit) -> None:
    lines, name = term_lines(fit), fit.ratio_name or "coefficient"
    interacting = any(len(block.factors) > 1 for block in fit.design.blocks)
    lead = "Each estimate is adjusted for the other terms. " * (len(fit.design.factors) > 1)
    lead += "That of a number is for one unit of it." * int((lines["kind"] == "term").any())
    lead += (
        " A term that is also in an interaction is shown at its partner's reference, or at zero."
        * interacting
    )
    page.heading("Coefficients", lead)
    words = {"reference": "reference", "curve": "see the curve"}
    shown = {
        "term": lines["label"],
        count_title(fit, lines["events"].notna().any()).lower(): list(
            map(counted, lines["events"], lines["rows"])
        ),
        name + " (95% CI)" * (fit.covariance is not None): [
            words.get(x.kind) or written(fit, x) for x in lines.itertuples()
        ],
        "p": lines["p_value"].map(_p),
    }
    if len(lines):
        table = pd.DataFrame({title: texts for title, texts in shown.items() if any(texts)})
        whole = lines["p_value"][lines["kind"].isin(["heading", "curve"])].notna().any()
        caption = "The p beside a term with several coefficients is Wald's test of them all." * int(whole)
        page.table(table, caption, indented=lines["kind"].isin(["level", "reference"]).tolist())
    if count := (lines["kind"] != "curve").sum():
        first = f" These are the first {plots.MOST_TERMS} of {count:,} lines." * int(count > plots.MOST_TERMS)
        page.figure(
            plots.plot_coefficients(fit),
            f"The same estimates, of which an open square is a reference.{first}",
        )
    if curves(fit):
        caption = "Against the value at the dot, with a pointwise 95% band, which is cut off where vast."
        page.figure(plots.plot_curves(fit), caption)
    page.notes([] if fit.comparison is None else [str(fit.comparison)])
    page.table(_coefficients(fit), "All coefficients, with their standard errors", folded=True)


def _p(value: float) -> str:
    return "" if math.isnan(value) else p_value(value)


def _coefficients(fit: Fit) -> pd.DataFrame:
    table, ratio = fit.table(), fit.ratio_name
    shown = table.filter(["estimate", "std_error", "statistic", "df", "p_value", "missing_share"])
    if "p_value" in shown:
        shown["p_value"] = shown["p_value"].map(p_value)
    if "df" in shown:
        shown["df"] = [f"{df:.1f}" if df < 1000 else ">1000" for df in shown["df"]]
    number = _ratio if ratio else cell
    if ratio:
        shown[ratio] = table["ratio"].map(_ratio)
    if "lower" in table:
        ends = table[["ratio_lower", "ratio_upper"] if ratio else ["lower", "upper"]].to_numpy()
        shown["95% interval"] = [
            "" if pd.isna(low) else f"{number(low)} to {number(high)}" for low, high in ends
        ]
    student = fit.df is not None or fit.imputations or fit.random
    header = {"statistic": "t" if student else "z", "std_error": "std. error", "p_value": "p"}
    return shown.rename(columns=header | {"missing_share": "variance due to gaps"}).reset_index()


def _ratio(value: float) -> str:
    """With enough digits to show its distance from 1, which is tiny for a column in small units."""
    gap = abs(value - 1)
    return cell(value, 2 - math.floor(math.log10(gap)) if 1e-10 < gap < 1e-2 else 4)
