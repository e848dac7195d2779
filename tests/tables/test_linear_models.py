import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from tables import oracles
from tables.oracles import FAMILIES, assert_same, patients

import fedkeel as fk

TERMS = "x + z + group"


def fit(family, table, terms=TERMS, **options):
    return fk.fit(f"{family} ~ {terms}", table, family=family, site="site", **options)


@given(st.sampled_from(list(FAMILIES)), st.integers(1, 40), st.floats(0.05, 5), st.integers(0, 99))
def test_any_split_of_the_rows_into_sites_gives_the_pooled_model(family, sites, evenness, seed):
    table, random = patients(160, seed=seed), np.random.default_rng(seed)
    table = table.sort_values(random.choice([family, "x", "group", "w"]))  # so that sites are unlike
    table["site"] = np.sort(random.choice(sites, len(table), p=random.dirichlet([evenness] * sites)))
    assert_same(fit(family, table), oracles.glm(f"{family} ~ {TERMS}", table, family))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("terms", [TERMS, "0 + group + x", "0 + x", "1"])
def test_weights_and_offsets_are_those_of_statsmodels(family, terms):
    table = patients()
    ours = fit(family, table, f"{terms} + offset(log(years))", weights="w")
    keywords = {"offset": np.log(table["years"]), "var_weights": table["w"]}
    pooled = oracles.glm(f"{family} ~ {terms}", table, family, **keywords)
    assert_same(ours, pooled)
    assert ours.deviance == pytest.approx(pooled.deviance)
    np.testing.assert_allclose(ours.predict(table), pooled.fittedvalues)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_whole_weight_is_that_many_copies_of_the_row(family):
    table = patients().assign(w=lambda rows: np.floor(rows["w"]))
    weighted, copied = fit(family, table, weights="w"), fit(family, table.loc[table.index.repeat(table["w"])])
    assert_same(weighted, copied)
    assert weighted.llf == pytest.approx(copied.llf)


def test_a_linear_regression_has_the_t_tests_of_weighted_least_squares():
    table = patients(40)
    table.loc[:4, "w"] = 0
    ours, used = fit("gaussian", table, weights="w"), table[5:]
    pooled = sm.WLS(used["gaussian"], oracles.design(TERMS, used), used["w"]).fit()
    assert_same(ours, pooled)
    np.testing.assert_allclose(ours.pvalues, pooled.pvalues, rtol=1e-6)
    np.testing.assert_allclose(ours.conf_int(0.1), pooled.conf_int(0.1))
    assert (ours.llf, ours.aic) == pytest.approx((pooled.llf, pooled.aic))


def test_ratios_are_the_exponentials_of_estimates_and_intervals():
    table = patients()
    ours, pooled = fit("binomial", table).table(), oracles.glm(f"binomial ~ {TERMS}", table, "binomial")
    np.testing.assert_allclose(ours["p_value"], pooled.pvalues, rtol=1e-6)
    np.testing.assert_allclose(ours["ratio"], np.exp(pooled.params))
    np.testing.assert_allclose(ours[["ratio_lower", "ratio_upper"]], np.exp(pooled.conf_int()))


@pytest.mark.parametrize("family", FAMILIES)
def test_robust_and_clustered_errors_are_those_of_statsmodels(family):
    table, formula = patients(sites=12), f"{family} ~ {TERMS}"
    assert_same(fit(family, table, errors="robust"), oracles.glm(formula, table, family, "HC0"))
    clustered, groups = fit(family, table, errors="cluster"), {"groups": pd.factorize(table["site"])[0]}
    pooled = oracles.glm(formula, table, family, "cluster", groups)
    assert_same(clustered, pooled)
    np.testing.assert_allclose(clustered.pvalues, 2 * stats.t.sf(abs(pooled.tvalues), 11), rtol=1e-6)


def test_robust_errors_with_weights_are_those_of_weighted_least_squares():
    table = patients()
    pooled = sm.WLS(table["gaussian"], oracles.design(TERMS, table), table["w"]).fit(cov_type="HC0")
    assert_same(fit("gaussian", table, weights="w", errors="robust"), pooled)


def test_robust_errors_of_a_multinomial_model_are_those_of_statsmodels():
    table = patients()
    ours = fk.fit(f"stage ~ {TERMS}", table, site="site", errors="robust")
    pooled = sm.MNLogit(table["stage"], oracles.design(TERMS, table)).fit(disp=False, cov_type="HC0")
    np.testing.assert_allclose(ours.bse, pooled.bse.to_numpy().T.ravel(), rtol=1e-7)
    np.testing.assert_allclose(ours.predict(table), pooled.predict(), rtol=1e-7)


def test_clustering_needs_more_sites_than_parameters():
    with pytest.raises(fk.InputError, match="5 sites and 5 parameters"):
        fit("binomial", patients(sites=5), errors="cluster")


@pytest.mark.parametrize(
    ("family", "estimator"),
    [
        ("gaussian", Ridge(alpha=0.1 * 400)),
        ("binomial", LogisticRegression(C=1 / (0.1 * 400), solver="newton-cholesky", tol=1e-12)),
        ("poisson", PoissonRegressor(alpha=0.1, solver="newton-cholesky", tol=1e-12)),
    ],
)
def test_the_ridge_acts_on_the_mean_loss_over_standardised_columns(family, estimator):
    table = patients(400)
    ours, columns = fit(family, table, l2=0.1), oracles.design(TERMS, table).drop(columns="Intercept")
    estimator.fit((columns - columns.mean()) / columns.std(ddof=0), table[family])
    slopes = estimator.coef_.ravel() / columns.std(ddof=0)
    np.testing.assert_allclose(
        ours.params, [*np.ravel(estimator.intercept_ - slopes @ columns.mean()), *slopes]
    )
    assert "p_value" not in ours.table()


def test_the_ridge_spares_site_intercepts():
    table = patients()
    ours = fit("binomial", table, l2=5.0, site_intercepts=True)
    residuals = (table["binomial"] - ours.predict(table)).groupby(table["site"]).sum()
    np.testing.assert_allclose(residuals, 0, atol=1e-8)


def test_intercepts_for_hundreds_of_tiny_sites_are_the_within_estimator():
    table = patients(900, sites=300)
    table["region"] = table.groupby("site")["w"].transform("mean")
    ours = fit("gaussian", table, "x + region + z", site_intercepts=True)
    assert ours.collinear == ["region"]
    assert_same(ours, sm.OLS(table["gaussian"], oracles.design("x + z + C(site)", table)).fit())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_units_of_columns_change_only_the_units_of_coefficients(family):
    table = patients()
    plain = fit(family, table)
    odd = fit(family, table.assign(x=table["x"] * 1e-9, z=table["z"] * 1e6 + 1.7e12))
    for ours, theirs in ((odd.params, plain.params), (odd.bse, plain.bse)):
        np.testing.assert_allclose(ours[1:] * [1e-9, 1e6, 1, 1], theirs[1:], rtol=1e-8)
    assert odd.exchanges == plain.exchanges


@pytest.mark.parametrize(("unit", "shift"), [(1e-12, 0), (1e12, 0), (1, 1e9)])
def test_the_unit_of_a_gaussian_outcome_changes_nothing_else(unit, shift):
    table = patients()
    plain, odd = (
        fit("gaussian", table),
        fit("gaussian", table.assign(gaussian=table["gaussian"] * unit + shift)),
    )
    np.testing.assert_allclose(odd.table()["statistic"][1:], plain.table()["statistic"][1:], rtol=1e-6)


@pytest.mark.parametrize(("family", "scale"), [("poisson", 1e6), ("poisson", 0.004), ("binomial", 0.003)])
def test_huge_counts_and_rare_events_fit_within_twelve_exchanges(family, scale):
    table, random = patients(20_000), np.random.default_rng(1)
    counts = random.poisson(scale * np.exp(table["x"] * 0.7))
    table[family] = counts if family == "poisson" else np.minimum(counts, 1)
    ours = fit(family, table)
    assert_same(ours, oracles.glm(f"{family} ~ {TERMS}", table, family))
    assert ours.exchanges <= 12


def test_a_level_that_a_site_lacks_works_in_any_order():
    """Scenario T1."""
    first = pd.DataFrame({"level": list("aabc"), "y": [1, 3, 4, 9]})
    second = pd.DataFrame({"y": [7, 6], "level": list("cb")})
    for sites in ([first, second], [second, first]):
        assert fk.fit("y ~ level", sites).params.to_dict() == pytest.approx(
            {"Intercept": 2, "level[T.b]": 3, "level[T.c]": 6}
        )


def test_an_outcome_listed_in_opposite_orders_has_one_event():
    """Scenario T2."""
    first = pd.DataFrame({"exposed": [0] * 4 + [1] * 4, "ill": ["no"] * 3 + ["yes"] * 4 + ["no"]})
    second = first.assign(ill=pd.Categorical(first["ill"], ["yes", "no"])).sort_values("ill")
    ours = fk.fit("ill ~ exposed", [first, second])
    assert (*ours.params, ours.bse["exposed"]) == pytest.approx((-1.09861, 2.19722, 1.15470), abs=1e-5)
    assert "ill = yes" in ours.summary()
    with pytest.raises(fk.InputError, match="south"):
        fk.fit("ill ~ exposed", {"north": first, "south": first.assign(ill=(first["ill"] == "yes") + 1)})


def test_a_site_with_no_usable_row_adds_nothing():
    table = patients(sites=8)
    table.loc[table["site"] == "s000", "w"] = -1
    ours = fit("binomial", table, where="w > 0", errors="cluster", by_site=True, validate=True)
    assert_same(ours, fit("binomial", table[table["w"] > 0], errors="cluster"))
    assert "s000" not in {*ours.sites, *ours.by_site["site"], *ours.validation.by_site.index}


@pytest.mark.parametrize("errors", ["classical", "robust"])
def test_as_many_parameters_as_rows_leave_no_p_value(errors):
    assert fit("gaussian", patients(3), "x + z", errors=errors).pvalues.isna().all()


def test_counts_that_are_all_zero_are_refused():
    with pytest.raises(fk.InputError, match="0 in every row"):
        fit("poisson", patients().assign(poisson=0))


def test_the_history_ends_at_the_mean_loss_of_the_fit():
    ours = fit("binomial", patients())
    assert (ours.history["loss"].diff()[1:] < 1e-15).all()
    assert ours.history["loss"].iloc[-1] == pytest.approx(-ours.llf / ours.rows)
