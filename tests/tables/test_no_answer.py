"""Collinear columns, separation, and methods that stop short."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.special import logsumexp, softmax
from tables import oracles
from tables.oracles import assert_same, patients

import fedkeel as fk
from fedkeel.problems.cox import Partial, SurvivalRows


@pytest.mark.parametrize("outcome", ["gaussian", "binomial", "stage", "Surv(day, event)"])
def test_the_later_of_collinear_columns_are_named_and_dropped(outcome):
    table = patients().assign(total=lambda rows: 0.1 * rows["x"] + 3 * rows["z"], one=7.7)
    fit = fk.fit(f"{outcome} ~ x + one + z + total + w", table, site="site")
    assert fit.collinear == ["one", "total"]
    assert "one and total" in fit.summary()
    reduced = fk.fit(f"{outcome} ~ x + z + w", table, site="site")
    assert_same(fit, reduced)
    np.testing.assert_allclose(fit.predict(table), reduced.predict(table))


@pytest.mark.parametrize(
    ("outcome", "options"),
    [
        ("gaussian", {"errors": "robust"}),
        ("binomial", {"by_site": True, "validate": True}),
        ("stage", {}),
        ("Surv(day, event)", {"test_hazards": True}),
        ("Surv(day, event)", {"shared_baseline": True}),
    ],
)
def test_nearly_collinear_columns_lose_no_accuracy(outcome, options):
    table = patients().assign(near=lambda rows: rows["x"] + 3e-6 * rows["w"])
    near, apart = (fk.fit(f"{outcome} ~ x + {last}", table, site="site", **options) for last in ("near", "w"))
    columns = ["estimate", "std_error"]
    np.testing.assert_allclose(near.table()[columns][-1:] * 3e-6, apart.table()[columns][-1:], rtol=1e-7)
    assert near.llf == pytest.approx(apart.llf, abs=1e-7)
    assert near.exchanges <= 12 or near.validation.overall.to_dict() == pytest.approx(
        apart.validation.overall.to_dict()
    )


def test_uncentred_sparse_columns_tell_a_square_from_a_difference():
    table = patients(600, sites=120).assign(
        year=lambda rows: 2000 + rows["z"] // 4,
        arrived=lambda rows: 1e5 + rows["x"],
        left=lambda rows: rows["arrived"] + rows["w"],
    )
    fit = fk.fit(
        "gaussian ~ year + I(year**2) + arrived + left + w", table, site="site", site_intercepts=True
    )
    assert (fit.design.sparse, fit.collinear) == (True, ["w"])
    centred = oracles.glm("gaussian ~ I(year - 2012) + I((year - 2012)**2) + x + w + site", table, "gaussian")
    assert (fit.params.iloc[2], fit.bse.iloc[2]) == pytest.approx(
        (centred.params.iloc[2], centred.bse.iloc[2])
    )


@pytest.mark.parametrize("shared", [False, True])
def test_a_group_with_no_events_has_no_hazard_ratio(shared):
    """Scenario T3."""
    table = pd.DataFrame({"time": [1, 2, 3, 4], "event": [1, 1, 0, 0], "group": [0, 0, 1, 1]})
    fit = fk.fit("Surv(time, event) ~ group", [table[::2], table[1::2]], shared_baseline=shared)
    assert (fit.status, fit.unbounded, fit.reached) == ("separated", ["group"], False)
    for estimate in (lambda: fit.params, lambda: fit.pvalues, lambda: fit.llf, lambda: fit.predict(table)):
        with pytest.raises(fk.NoFit, match="No finite estimate exists for group"):
            estimate()
    assert fit.to_dict()["p_values"] == fit.to_dict()["coefficients"] == {}


@pytest.mark.parametrize(
    ("outcome", "family", "value", "names"),
    [
        ("binomial", None, 0, ["group[T.c]"]),
        ("binomial", None, 1, ["group[T.c]"]),
        ("poisson", "poisson", 0, ["group[T.c]"]),
        ("stage", None, "II", ["II: group[T.c]", "III: group[T.c]"]),
    ],
)
@pytest.mark.parametrize("method", [None, "lbfgs", "auto"])
def test_a_level_with_one_outcome_is_the_only_term_named(outcome, family, value, names, method):
    """Scenario T3."""
    table = patients()
    table.loc[table["group"] == "c", outcome] = value
    fit = fk.fit(f"{outcome} ~ x + z + group", table, family, "site", method)
    assert (fit.status, fit.unbounded) == ("separated", names)
    assert method or fit.exchanges <= 14
    assert fk.fit(f"{outcome} ~ x + z + group", table, family, "site", method, l2=0.01).reached


@pytest.mark.parametrize("formula", ["I(x > 0.5) ~ x + z", "Surv(exp(-x), event) ~ x"])
def test_a_number_that_decides_the_outcome_is_named(formula):
    fit = fk.fit(formula, patients(), site="site")
    assert fit.status == "separated"
    assert "x" in fit.unbounded
    assert fit.exchanges <= 20


def test_a_separated_fit_that_continues_its_checkpoint_is_separated_again(tmp_path):
    table = patients().assign(binomial=lambda rows: rows["binomial"] * (rows["group"] != "c"))
    for _ in range(2):
        fit = fk.fit("binomial ~ x + group", table, site="site", checkpoint=tmp_path)
        assert (fit.status, fit.unbounded) == ("separated", ["group[T.c]"])
    assert fit.run.resumed_from > 0


def test_separation_is_named_where_large_counts_hide_the_loss_that_it_gains():
    table = two_rates(1e12, apart=False).query("low == 0").assign(none=lambda rows: rows.index < 50)
    table["count"] *= ~table["none"]
    assert fk.fit("count ~ none", table, "poisson", "site", accept="count").unbounded == ["none"]


@pytest.mark.parametrize("shared", [False, True])
@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(8, 25), st.integers(1, 4))
def test_a_cox_model_is_separated_exactly_where_a_linear_programme_says_so(shared, seed, rows, width):
    random = np.random.default_rng(seed)
    columns = random.normal(size=(rows, width))
    time = random.exponential(np.exp(3 * columns @ random.normal(size=width)))
    event = (random.random(rows) < 0.5) | (time == time.min())
    ahead = (columns[:, None] - columns)[event[:, None] & (time[:, None] <= time)]
    separated = linprog(-ahead.sum(axis=0), -ahead, np.zeros(len(ahead)), bounds=(-1, 1)).fun < -1e-7
    table = pd.DataFrame(columns).add_prefix("x").assign(time=time, event=event)
    fit = fk.fit("Surv(time, event) ~ .", [table[:3], table[3:]] if shared else table, shared_baseline=shared)
    assert fit.status == ("separated" if separated else "converged")


def two_rates(high, apart):
    group = np.arange(1000) % 2
    counts = np.random.default_rng(0).poisson(np.where(group, 0.02, high))
    return pd.DataFrame({"count": counts, "low": group, "site": group if apart else np.arange(1000) // 250})


@pytest.mark.parametrize(("high", "apart"), [(1e6, False), (1e9, False), (1e9, True), (1e11, False)])
def test_rates_that_lie_far_apart_have_the_ratio_of_their_counts(high, apart):
    table = two_rates(high, apart)
    fit, counts = fk.fit("count ~ low", table, "poisson", "site"), table.groupby("low")["count"].sum()
    assert fit.params["low"] == pytest.approx(np.log(counts[1] / counts[0]), abs=1e-6)
    assert fit.bse["low"] == pytest.approx(np.sqrt((1 / counts).sum()), rel=1e-6)


def test_a_column_that_large_counts_drown_is_not_dropped_as_collinear():
    with pytest.raises(fk.InputError, match=r"low is told from the other terms only by rows .* rounding"):
        fk.fit("count ~ low", two_rates(1e12, apart=True), "poisson", "site")


def test_only_the_level_with_no_counts_is_named_beside_rates_that_lie_far_apart():
    table = two_rates(1e9, apart=False).assign(none=lambda rows: rows.index < 50)
    table.loc[table["none"], "count"] = 0
    assert fk.fit("count ~ low + none", table, "poisson", "site").unbounded == ["none"]


@pytest.mark.parametrize("lacking", ["I", "III"])
def test_site_intercepts_name_the_site_that_lacks_a_class_and_the_cures_work(lacking):
    table = patients()
    table = table[(table["site"] != "s002") | (table["stage"] != lacking)]
    with pytest.raises(fk.InputError, match=f"but s002 has no row where stage is {lacking}\\. Merge"):
        fk.fit("stage ~ x", table, site="site", site_intercepts=True)
    assert fk.fit("stage ~ x + site", table, site="site", l2=0.01).reached
    fit = fk.fit("stage ~ x", table, site="site", site_intercepts=True, exclude_sites="s002")
    rest = table[table["site"] != "s002"]
    pooled = sm.MNLogit(rest["stage"], oracles.design("x + C(site)", rest)).fit(disp=False)
    np.testing.assert_allclose(fit.params, pooled.params.to_numpy().T.ravel(), atol=1e-7)


@pytest.mark.parametrize("far", [1e3, 1e5, 1e7])
def test_a_far_outlier_that_fits_is_not_separation(far):
    table = patients()
    table.loc[0, ["x", "binomial"]] = far, 1
    fit = fk.fit("binomial ~ x + z", table, site="site", accept="x")
    assert_same(fit, oracles.glm("binomial ~ x + z", table[1:], "binomial"), 1e-6)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(8, 40), st.integers(1, 5))
def test_separation_is_found_exactly_where_a_linear_programme_finds_it(seed, rows, width):
    random = np.random.default_rng(seed)
    columns = np.where(
        random.random(width) < 0.5, random.normal(size=(rows, width)), random.random((rows, width)) < 0.2
    )
    y = (columns @ random.normal(size=width) > random.logistic(size=rows)).astype(int)
    y[:2] = 0, 1
    signed = np.column_stack([np.ones(rows), columns]) * (2 * y - 1)[:, None]
    separated = linprog(-signed.sum(axis=0), -signed, np.zeros(rows), bounds=(-1, 1)).fun < -1e-7
    table = pd.DataFrame(columns).add_prefix("x").assign(y=y)
    assert fk.fit("y ~ .", [table[:3], table[3:]]).status == ("separated" if separated else "converged")


@pytest.mark.parametrize(
    ("method", "rounds", "status"),
    [
        (fk.FedAvg(step=1, local_steps=10), 60, "drifted"),
        (fk.GradientDescent(step=0.01), 60, "budget"),
        (fk.GradientDescent(step=1000), 60, "diverged"),
        (fk.Newton(), 1, "budget"),
    ],
)
def test_a_method_that_stops_short_gives_its_cause_and_no_estimates(method, rounds, status):
    fit = fk.fit("binomial ~ x + z", patients(), site="site", method=method, rounds=rounds)
    assert fit.status == status
    assert "pooled answer" in fit.message
    assert "estimate" not in fit.summary()
    with pytest.raises(fk.NoFit):
        fit.table()


def wide(levels=1100):
    table = patients(6 * levels)
    return table.assign(
        ward=[f"w{number % levels:04}" for number in np.random.default_rng(0).permutation(len(table))]
    )


def test_a_wide_model_is_fitted_by_auto_on_sparse_rows_without_a_hessian():
    table = wide()
    fit = fk.fit("binomial ~ x + ward", table, site="site", l2=0.01, accept="ward")
    assert (fit.status, fit.method, fit.design.sparse, fit.bse.empty) == ("converged", "auto", True, True)
    assert fit.ledger.bytes_up / fit.exchanges < 4 * 8 * 1101 * 10
    columns = oracles.design("x + ward", table)
    slopes = (fit.predict(table) - table["binomial"]) @ columns / len(
        table
    ) + 0.01 * fit.params * columns.var(ddof=0)
    np.testing.assert_allclose(slopes, 0, atol=1e-8)


def test_a_wide_model_with_no_finite_answer_is_not_shown_as_a_fit():
    table = wide()
    table["poisson"] = (table["poisson"] + 1) * (table["ward"] != "w0005")
    fit = fk.fit("poisson ~ x + ward", table, "poisson", "site", accept="ward")
    assert fit.status == "separated"
    assert fit.unbounded == ["ward[T.w0005]"]


def test_a_model_that_overflows_at_the_sites_is_a_divergence():
    method = fk.GradientDescent(step=1e4)
    fit = fk.fit("poisson ~ x", patients(), "poisson", "site", method, rounds=1)
    assert fit.status == "diverged"


@pytest.mark.parametrize("far", [3e3, 1e5])
@pytest.mark.parametrize("errors", ["classical", "robust"])
def test_a_far_outlier_who_dies_first_is_not_separation(far, errors):
    table = patients()
    table.loc[0, ["x", "day", "event"]] = far, 0.5, 1
    fit, without = (
        fk.fit("Surv(day, event) ~ x + z", rows, site="site", errors=errors) for rows in (table, table[1:])
    )
    assert_same(fit, without)
    assert fit.llf == pytest.approx(oracles.cox("x + z", table[1:], "day", "event", "site").llf)


@pytest.mark.parametrize("far", [3e3, 1e5])
@pytest.mark.parametrize("errors", ["classical", "robust"])
def test_a_far_outlier_under_a_shared_baseline_leaves_the_fit_of_the_other_rows(far, errors):
    table = patients()
    table.loc[0, ["x", "day", "event"]] = far, 0.5, 1
    fit = fk.fit("Surv(day, event) ~ x + z", table, site="site", errors=errors, shared_baseline=True)
    assert_same(fit, fk.fit("Surv(day, event) ~ x + z", table[1:].drop(columns="site"), errors=errors), 1e-7)
    np.testing.assert_allclose(fit.params, oracles.cox("x + z", table[1:], "day", "event").params, atol=1e-8)


@pytest.mark.parametrize("formula", ["binomial ~ x + z", "Surv(day, event) ~ x + z"])
def test_an_outlier_too_far_for_double_precision_is_not_called_separation(formula):
    table = patients()
    table.loc[0, ["x", "day", "event", "binomial"]] = 1e9, 0.5, 1, 1
    fit = fk.fit(formula, table, site="site")
    assert fit.status == "drifted"
    assert "extreme outlier" in fit.message


def test_strata_may_lie_far_apart_in_a_column():
    table = patients()
    apart = table.assign(x=table["x"] + 3000 * (table["group"] == "a"))
    fit = fk.fit("Surv(day, event) ~ x + strata(group)", apart, site="site")
    assert_same(fit, oracles.cox("x", table, "day", "event", ["site", "group"]), 1e-7)


def test_a_cox_model_of_any_spread_has_the_likelihood_of_its_definition():
    time = np.arange(300.0)
    x = np.random.default_rng(0).normal(size=300) - 3 * time
    rows = SurvivalRows(x[:, None], time, np.ones(300), np.zeros(300, int), np.zeros(300), np.ones(300))
    partial = Partial(rows, np.ones(1))
    assert partial.loss() == pytest.approx(sum(logsumexp(x[i:]) - x[i] for i in range(300)))
    assert partial.gradient()[0] == pytest.approx(sum(softmax(x[i:]) @ x[i:] - x[i] for i in range(300)))
