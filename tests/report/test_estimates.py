"""The parts of a fit's page that a paper would print."""

import html
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from tables.oracles import patients

import fedkeel as fk
from fedkeel import report
from fedkeel.tables.results.terms import curves, term_lines

TABLE = patients(800)
SPLINE = "bs(z, knots=[50], degree=2, lower_bound=20, upper_bound=80)"


def shown(fit, folder):
    """The page's text, without its figures and with a bar between its elements."""
    page = re.sub(r"<svg.*?</svg>", "", report.fit_report(fit, folder).read_text("utf-8"), flags=re.S)
    return html.unescape(re.sub(r"(<[^>]+>\s*)+", "|", page.partition("<body>")[2]))


@pytest.mark.parametrize(
    ("formula", "options", "event"),
    [
        ("binomial ~ C(group, Treatment('b')) + event + x", {}, "binomial"),
        ("Surv(time, binomial) ~ C(group, Treatment('b')) + event", {}, "binomial"),
        (
            "poisson ~ C(group, Treatment('b')) + event",
            {"family": "poisson", "site_intercepts": True},
            "poisson",
        ),
    ],
)
def test_every_level_has_a_line_with_its_rows_and_events(formula, options, event):
    lines = term_lines(fk.fit(formula, TABLE, site="site", **options))[:7]
    assert list(lines["label"]) == ["group", "a", "b", "c", "event", "0", "1"]
    assert list(lines["kind"]) == ["heading", "level", "reference", "level", "heading", "reference", "level"]
    counts = pd.concat(TABLE.groupby(name)[event].agg(["size", "sum"]) for name in ("group", "event"))
    np.testing.assert_allclose(lines[["rows", "events"]].dropna(), counts)


def test_a_spline_is_a_curve_with_the_band_of_its_contrasts():
    fit = fk.fit(f"gaussian ~ {SPLINE} * group + x + I(x**2)", TABLE)
    spline = "bs(z, knots=[50], degree=2, lower_bound=20, upper_bound=80)"
    oracle, (age, square) = smf.ols(f"gaussian ~ {spline} * group + x + I(x**2)", TABLE).fit(), curves(fit)
    own = age.table[age.table["group"] == "group = b"]
    rows = [pd.DataFrame({"z": z, "group": "b", "x": 0.0}, own.index) for z in (own["value"], 50.0)]
    difference = np.subtract(*(np.asarray(oracle.get_prediction(each).predicted_mean) for each in rows))
    np.testing.assert_allclose(own["estimate"], difference, atol=1e-8)
    last = fit.contrast({"z": 80, "group": "b"}, {"z": 50, "group": "b"})
    np.testing.assert_allclose(own.iloc[-1][["lower", "upper"]].astype(float), last[["lower", "upper"]])
    assert square.terms == ["x", "I(x ** 2)"]
    assert len(report.plot_curves(fit).axes) == 2
    assert not term_lines(fit)["label"].str.contains(r"\[1\]").any()


def test_the_header_says_what_was_fitted_and_the_optimiser_comes_last(tmp_path):
    table = TABLE.assign(x=TABLE["x"].mask(TABLE.index % 9 == 0))
    options = {"where": "z > 25", "propensity": "event ~ x", "impute": 2, "missing": {"x": -99}}
    text = shown(fk.fit("binomial ~ event", table, site="site", **options), tmp_path)
    header, _, rest = text.partition("|Effect|")
    for words in ("where z > 25", "x imputed 2 times", "propensity (ate), from event ~ x", "--missing x=-99"):
        assert words in header
    places = [
        rest.index(f"|{words}|") for words in ("difference", "Balance", "reference", "Rows", "Exchanges")
    ]
    assert places == sorted(places)


def test_the_forests_print_events_totals_and_estimates():
    fit = fk.fit("binomial ~ event", TABLE, site="site", by_site=True)
    for figure, rows in (
        (report.plot_forest(fit), "site == 's000'"),
        (report.plot_coefficients(fit), "event == 1"),
    ):
        texts = {label.get_text() for axis in figure.axes[0].child_axes for label in axis.get_yticklabels()}
        own, pooled = TABLE.query(rows)["binomial"], smf.logit("binomial ~ event", TABLE).fit(disp=0)
        ends = np.exp([pooled.params["event"], *pooled.conf_int().loc["event"]])
        assert {f"{own.sum()}/{len(own)}", "{:.2f} ({:.2f} to {:.2f})".format(*ends)} <= texts


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (f"stage ~ group + {SPLINE}", {"effect": "group", "by_site": True}),
        ("binomial ~ poly(z, 2) + group", {"l2": 0.1}),
        ("gaussian ~ 0 + group + group:x", {}),
        ("gaussian ~ cr(log(z), knots=[3.8], lower_bound=2.9, upper_bound=4.4)", {"by_site": True}),
        ("gaussian ~ 1", {}),
    ],
)
def test_unusual_models_have_a_page_also_once_saved(formula, options, tmp_path):
    fit = fk.fit(formula, TABLE, site="site", **options)
    fit.save(tmp_path)
    for text in (shown(fit, tmp_path), shown(fk.load(tmp_path), tmp_path)):
        assert fit.params.index[-1] in text
        assert "nan" not in re.split(r"\W", text)
