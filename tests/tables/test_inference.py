"""The figures beside the coefficients. Values are from R 4.2.2 and survival 3.5.3, unless computed here."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score
from tables import oracles

import fedkeel as fk
from fedkeel.report import fit_report

SURVIVAL = "Surv(leave - entry, event)"


@pytest.fixture(scope="module")
def table():
    """Follow-up is a difference of ages, so equal times differ by rounding."""
    rows = oracles.patients(240, sites=6)
    entry, whole = rows["z"].round(1), np.ceil(rows["w"])
    rows = rows.assign(entry=entry, leave=(entry + rows["day"] / 10).round(1), k=whole, n=whole + 3)
    return rows.assign(p=np.minimum(rows["poisson"], rows["n"]) / rows["n"])


def fit(formula, table, **options):
    return fk.fit(formula, table, site="site", **options)


@pytest.mark.parametrize(
    ("shared", "weights", "expected"),
    [
        (False, "w", [0.508259366, 0.091355341, -1240.275828, 0.308162749, 2.862911436, 3.387950711]),
        (False, "k", [0.494279521, 0.055557186, -1575.122193, 0.545313939, 3.481169844, 4.406432250]),
        (True, "w", [0.567713188, 0.078026070, -1857.140918, 1.331559546, 0.672731472, 1.915794426]),
        (True, "k", [0.560423647, 0.049338860, -2317.194001, 1.260170215, 0.867010602, 1.947394740]),
    ],
)
def test_weighted_cox_models_with_near_ties_are_coxph_and_cox_zph(table, shared, weights, expected):
    ours = fit(f"{SURVIVAL} ~ x + group", table, weights=weights, shared_baseline=shared, test_hazards=True)
    assert_allclose(
        [ours.params["x"], ours.bse["x"], ours.llf, *ours.hazards_test["chi_square"]], expected, 1e-7
    )
    assert ours.errors == ("robust" if weights == "w" else "classical")


def test_near_ties_in_different_files_share_a_risk_set(table):
    files = [rows for _, rows in table.groupby("site")]
    near = fk.fit(f"{SURVIVAL} ~ x", files, shared_baseline=True)
    oracles.assert_same(near, oracles.cox("x", table, "day", "event"))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_unit_of_time_ties_nothing(table, unit):
    ours = fit("Surv(day, event) ~ x", table.assign(day=table["day"] * unit))
    oracles.assert_same(ours, oracles.cox("x", table, "day", "event", "site"))


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (None, [56, 24, 0.3506429274, 0.2812475819, 0.4207175196]),
        ("w", [125.3867343187, 49.9377023195, 0.3500895744, 0.2736036177, 0.4274394574]),
        ("k", [148, 62, 0.3435906347, 0.3008011137, 0.3867302421]),
    ],
)
def test_curves_are_survfits(table, weights, expected):
    curves = fk.kaplan_meier(SURVIVAL, table, [0.3, 0.75, 1.2], site="site", weights=weights)
    assert_allclose(curves.iloc[-1, 2:].astype(float), expected)


def test_clustered_curves_have_survfits_error_with_the_correction_for_few_sites(table):
    curve = fk.kaplan_meier(SURVIVAL, table, [1.2], site="site", errors="cluster").iloc[0]
    reach = 2.570581836 * np.sqrt(6 / 5) * 0.05561062649 / (-curve["survival"] * np.log(curve["survival"]))
    assert curve["lower"] == pytest.approx(curve["survival"] ** np.exp(reach))


def test_the_stroke_trials_curve_does_not_depend_on_the_times_asked_for(data):
    curves = fk.kaplan_meier("Surv(TD, DIED)", data / "ist.csv.gz", [180, 365], by="RXASP", site="COUNTRY")
    assert_allclose(curves["survival"][:2], [0.777, 0.7346], atol=6e-4)
    assert list(curves["at_risk"][:2]) == [6113, 114]


@pytest.mark.parametrize(
    ("large", "small", "options", "statistic"),
    [
        ("binomial ~ x + group", "binomial ~ x", {"weights": "k", "errors": "robust"}, 4.64968302),
        ("gaussian ~ poly(z, 3)", "gaussian ~ z", {"errors": "cluster"}, 14.7167278),
        ("Surv(day, event) ~ x + group", "Surv(day, event) ~ 1", {"weights": "w"}, 35.97192659),
    ],
)
def test_under_robust_errors_a_nested_test_is_walds(table, large, small, options, statistic):
    for own, other in [(large, small), (small, large)][: 1 if small.endswith("1") else 2]:
        test = fit(own, table, against=other, **options).to_dict()["wald_test"]
        assert (test["smaller"], test["chi_square"]) == (small, pytest.approx(statistic))


@pytest.mark.parametrize(("large", "term"), [("x + z", "z"), ("x", "Intercept")])
@pytest.mark.parametrize("errors", ["robust", "cluster"])
def test_a_wald_test_of_one_column_has_its_p_value(table, errors, large, term):
    small = "gaussian ~ x" if term == "z" else "gaussian ~ 0 + x"
    ours = fit(
        f"gaussian ~ {large}", table.assign(gaussian=table["gaussian"] - 97), errors=errors, against=small
    )
    assert ours.comparison.p_value == pytest.approx(ours.pvalues[term])


@pytest.mark.parametrize("errors", ["robust", "cluster"])
def test_a_sites_own_error_is_its_sandwich(table, errors):
    own = fit("binomial ~ x", table, weights="w", errors=errors, by_site=True).by_site
    assert own["std_error"][0] == pytest.approx(0.3135701474)


def test_a_proportion_with_its_trials_is_glms(table):
    ours = fit("p ~ x + group", table, family="binomial", weights="n")
    found = ours.params["x"], ours.llf, ours.deviance, ours.statistics["dispersion"]
    assert_allclose(found, [1.02009282096, -415.83127362, 538.60441145, 1.915954679])
    assert "overdispersed" in ours.cautions[0]


@pytest.mark.parametrize("values", [(0.2, 0.4), (0, 0.5), (0.5, 1)])
def test_two_fractions_are_not_an_event_and_its_absence(values):
    rows = pd.DataFrame({"p": np.repeat(values, [6, 2]), "n": 10})
    assert fk.fit("p ~ 1", rows, "binomial", weights="n").predict(rows)[0] == pytest.approx(rows["p"].mean())
    assert fk.fit("p ~ 1", rows).params["Intercept"] == pytest.approx(rows["p"].mean())


def test_a_count_is_no_binomial_outcome(table):
    with pytest.raises(fk.InputError, match="not between 0 and 1"):
        fit("poisson ~ x", table, family="binomial")


@pytest.mark.parametrize("form", ["counts", "rare", "rates", "tallied"])
@pytest.mark.parametrize("extra", [False, True])
def test_a_caution_comes_where_counts_are_overdispersed_and_only_there(form, extra):
    random = np.random.default_rng(0)
    x, years = random.integers(0, 2, 2000), random.uniform(2, 9, 2000)
    years *= np.where(np.arange(2000) % 2, 1e-4, 1) if form == "rare" else 1
    y = random.poisson(years * np.exp(x / 2) * (random.gamma(2, 0.5, 2000) if extra else 1))
    rows, formula, options = pd.DataFrame({"x": x, "y": y, "w": years}), "y ~ x + offset(log(w))", {}
    if form == "rates":
        formula, options = "I(y / w) ~ x", {"weights": "w"}
    if form == "tallied":
        rows["y"] = random.poisson(3 * (random.gamma(2, 0.5, 2000) if extra else np.ones(2000)))
        rows, formula, options = rows[["x", "y"]].value_counts().reset_index(), "y ~ x", {"weights": "count"}
    assert bool(fk.fit(formula, rows, "poisson", **options).cautions) == extra
    assert not fk.fit(formula, rows, "poisson", errors="robust", **options).cautions


def test_the_dispersion_and_its_caution_are_in_every_output(data, tmp_path):
    ours = fk.fit("los ~ hmo", data / "medpar.csv", "poisson", "provnum", against="los ~ 1")
    pooled = oracles.glm("los ~ hmo", oracles.read(data / "medpar.csv"), "poisson")
    assert ours.to_dict()["dispersion"] == pytest.approx(pooled.pearson_chi2 / pooled.df_resid)
    ours.save(tmp_path)
    page = fit_report(ours, tmp_path / "report.html").read_text()
    for text in (ours.summary(), json.dumps(ours.to_dict()), fk.load(tmp_path).summary(), page):
        assert "overdispersed" in text
    assert pd.read_csv(tmp_path / "comparison.csv")["test"][0] == "Likelihood-ratio test"


def test_matched_pairs_are_refused_intercepts_and_the_advice_gives_their_odds_ratio():
    exposed = np.repeat([[1, 0], [0, 1], [1, 1]], [30, 10, 20], axis=0).ravel()
    pairs = pd.DataFrame({"site": np.arange(120) // 2, "case": [1, 0] * 60, "exposed": exposed})
    for terms, options in (("exposed", {"site_intercepts": True}), ("exposed + C(site)", {})):
        with pytest.raises(fk.InputError, match=r"too small .* Surv\(1, case\)"):
            fit(f"case ~ {terms}", pairs, **options)
    assert fit("Surv(1, case) ~ exposed", pairs).params["exposed"] == pytest.approx(np.log(3))
    biased = fit("case ~ exposed", pairs, site_intercepts=True, accept="small-sites")
    assert biased.params["exposed"] == pytest.approx(2 * np.log(3))
    assert "roughly 100%" in biased.cautions[0]


def test_the_auc_of_all_sites_is_over_all_pairs(table):
    risk = pd.concat(
        oracles.glm("binomial ~ x", table[table["site"] != site], "binomial").predict(
            oracles.design("x", rows)
        )
        for site, rows in table.groupby("site")
    ).sort_index()
    overall = fit("binomial ~ x", table, validate=True).validation.overall
    assert overall["auc"] == pytest.approx(roc_auc_score(table["binomial"], risk))


def test_a_third_status_is_not_advised_into_the_event(table):
    with pytest.raises(fk.InputError, match=r"I\(status == VALUE\).*competing event") as error:
        fit("Surv(day, status) ~ x", table.assign(status=np.arange(240) % 3))
    assert "> 0" not in str(error.value)


def test_a_site_with_one_proportion_has_a_finite_intercept(table):
    rows = table.assign(p=table["p"].mask(table["site"] == "s000", 0.25).mask(table["site"] == "s001", 0))
    ours = fit("p ~ x", rows, family="binomial", weights="n", site_intercepts=True)
    assert ours.sites == ["s000", "s002", "s003", "s004", "s005"]
