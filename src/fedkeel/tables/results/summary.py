"""A fit as text to read."""

from __future__ import annotations

import math
import textwrap

import numpy as np

from fedkeel.tables.counts import ALL_SITES
from fedkeel.tables.fitting.recipe import site_columns
from fedkeel.tables.results.contrasts import term_tests
from fedkeel.tables.results.estimates import Estimates
from fedkeel.tables.site.weighting import ESTIMANDS
from fedkeel.tables.text import MOST_SITES, Text, aligned, frame_text, number, p_value


def summary(fit: Estimates, with_cause: bool) -> Text:
    notes = _filled([sentence for sentence in fit.description if sentence not in fit.cautions])
    parts = [f"{fit.design.title} ({fit.family}): {fit.formula}", _flow(fit), notes]
    if fit.reached:
        measures = ", ".join(f"{name} {value:.5f}" for name, value in fit.statistics.items())
        parts += [
            _coefficients(fit),
            _random(fit),
            _filled(fit.cautions),
            measures and f"{measures[0].upper()}{measures[1:]}.",
            *_effects(fit),
            *_options(fit),
        ]
    if fit.reached or with_cause:
        parts.append(textwrap.fill(fit.message if fit.reached else f"No fit. {fit.message}", 110))
    return Text("\n\n".join(filter(None, parts)))


def _filled(sentences: list[str]) -> str:
    return "\n".join(textwrap.fill(sentence, 110, subsequent_indent="  ") for sentence in sentences)


def _flow(fit: Estimates) -> str:
    flows = list(fit.design.sites)
    sites = f"{len(fit.sites)} site{'s' * (len(fit.sites) > 1)}"
    if fit.privacy:
        return f"About {fit.rows:,} rows used, at {sites}."
    head = f"{fit.rows:,} of {fit.rows + fit.rows_dropped:,} rows used, at {sites}."
    if len(flows) > MOST_SITES:
        flows = sorted(
            (flow for flow in flows if flow.used < flow.read), key=lambda flow: flow.used - flow.read
        )
    lines = [[flow.site, f"{flow.read:,}", f"{flow.used:,}", flow.left_out] for flow in flows[:MOST_SITES]]
    if rest := flows[MOST_SITES:]:
        read, used = sum(flow.read for flow in rest), sum(flow.used for flow in rest)
        lines.append([f"{len(rest)} more", f"{read:,}", f"{used:,}", f"{read - used:,}; see --json or --out"])
    return f"{head}\n{aligned(['site', 'read', 'used', 'left out'], lines, (0, -1))}" if lines else head


def _coefficients(fit: Estimates) -> str:
    design, table, more = fit.design, fit.table(), ""
    sites = [name for name, own in zip(design.columns, site_columns(design), strict=True) if own]
    if len(sites) > MOST_SITES:
        table = table.drop(design.coefficient_names(sites), errors="ignore")
        more = f"\nThe {len(sites)} site intercepts are not shown; see --json or --out."
    curved = {block.term for block in design.blocks if any(design.factors[i].basis for i in block.factors)}
    if curved and fit.ratio_name:  # one column of a spline cannot change alone, so it has no ratio
        pairs = zip(design.columns, design.terms_of_columns, strict=True)
        names = design.coefficient_names([column for column, term in pairs if term in curved])
        table.loc[table.index.isin(names), table.columns.str.startswith("ratio")] = np.nan
        more += "\nFor the ratio between two values of a curve, use fedkeel contrast; the report draws them."
    columns = {"term": list(table.index), "estimate": [number(value) for value in table["estimate"]]}
    if "std_error" in table:
        columns["std. error"] = [number(value) for value in table["std_error"]]
        columns["t" if fit.df or "df" in table else "z"] = [number(value, 2) for value in table["statistic"]]
        if fit.random:
            columns["df"] = [f"{value:.1f}" if value < 1000 else ">1000" for value in table["df"]]
        columns["p"] = [p_value(value) for value in table["p_value"]]
    if fit.ratio_name:
        columns[fit.ratio_name] = [number(value, 4) for value in table["ratio"]]
    if "std_error" in table:
        ends = table[["ratio_lower", "ratio_upper"] if fit.ratio_name else ["lower", "upper"]].to_numpy()
        columns["95% interval"] = [
            "-" if math.isnan(lower) else f"{number(lower, 4)} to {number(upper, 4)}" for lower, upper in ends
        ]
    return aligned(list(columns), [list(line) for line in zip(*columns.values(), strict=True)]) + more


def _random(fit: Estimates) -> str:
    if fit.random is None:
        return ""
    table = fit.random.table().rename(columns={"sd": "standard deviation"})
    return f"Random effects of {fit.random.grouping}\n{frame_text(table)}"


def _effects(fit: Estimates) -> list[str]:
    parts = []
    if fit.covariance is not None and len(tests := term_tests(fit).query("df > 1")):
        parts.append(
            f"Wald tests of the terms with several coefficients\n{frame_text(tests.head(MOST_SITES))}"
        )
    if fit.balance is not None:
        title = "Balance: the arms' means and their standardised difference, before and after weighting"
        parts.append(f"{title}\n{frame_text(fit.balance)}")
    if fit.effect is not None:
        parts.append(f"{effect_title(fit)}\n{frame_text(fit.effect)}")
    return parts


def effect_title(fit: Estimates) -> str:
    assert fit.standardised is not None
    column, levels = fit.standardised.compared
    kind = "means" if fit.design.outcome.kind == "number" else "risks"
    among = ESTIMANDS[fit.propensity.estimand if fit.propensity else "ate"].population
    return f"Standardised {kind} by {column} among {among}, compared with {column} = {levels[0]}"


def _options(fit: Estimates) -> list[str]:
    parts = []
    if fit.comparison is not None:
        parts.append(textwrap.fill(str(fit.comparison), 110))
    if fit.by_site is not None and fit.heterogeneity is not None and len(fit.by_site):
        table = fit.heterogeneity
        if len(fit.sites) <= 6:
            own = fit.by_site.groupby("term", sort=False)["estimate"]
            lines = [[term, *(number(value, 4) for value in values)] for term, values in own]
            parts.append(
                f"Each site's own estimates (- where it has none)\n{aligned(['term', *fit.sites], lines)}"
            )
        parts.append(f"Heterogeneity of the sites' own estimates\n{frame_text(table)}")
    if fit.random_effects is not None and 0 < fit.random_effects["group"].nunique() <= MOST_SITES:
        parts.append(f"Each group's own effects\n{frame_text(fit.random_effects, index=False)}")
    if fit.hazards_test is not None:
        title = "Proportional hazards: score tests for a coefficient that changes with time"
        parts.append(f"{title}\n{frame_text(fit.hazards_test)}")
    if (curves := fit.survival_curves) is not None:
        table = curves.table.drop(columns="note", errors="ignore")
        parts.append(f"{curves.title}\n{frame_text(table, index=False)}")
        if curves.medians is not None:
            parts.append(f"Median survival (- where it is not reached)\n{frame_text(curves.medians)}")
        if curves.log_rank is not None:
            parts.append(f"Log-rank tests\n{frame_text(curves.log_rank)}")
    if (baseline := fit.baseline_hazard) is not None:
        pooled = baseline[baseline["site"] == ALL_SITES].assign(risk=lambda t: -np.expm1(-t["hazard"]))
        table = pooled[[*["stratum"] * bool(fit.design.strata), "time", "risk"]]
        parts.append(
            f"Absolute risk at a relative hazard of 1, over all sites\n{frame_text(table, index=False)}"
        )
    if fit.validation is not None:
        parts += fit.validation.paragraphs("Each site predicted by a fit without it")
    return parts
