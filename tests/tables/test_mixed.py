"""Mixed models. The values for public tables are those of lme4 1.1-31 on the pooled rows."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import fedkeel as fk
from fedkeel.cli import main

STROKE = "ID14 ~ RXASP + AGE + SEX + RSBP + RCONSC + (1 | HOSPNUM)"


def wards(seed=0, count=24, sd=0.7, slope=0.4, most=30):
    """Wards of 1 to `most` rows in four hospitals, with an outcome for each family."""
    random = np.random.default_rng(seed)
    ward = np.repeat(np.arange(count), random.integers(1, most + 1, count))
    x, rows = random.normal(size=len(ward)), len(ward)
    effect = 0.5 * x + sd * random.normal(size=count)[ward] + slope * random.normal(size=count)[ward] * x
    latent = effect + random.logistic(size=rows)
    return pd.DataFrame(
        {
            "hospital": [f"h{number % 4}" for number in ward],
            "ward": ward,
            "x": x,
            "arm": random.choice(["control", "drug"], rows),
            "w": random.integers(1, 4, rows),
            "gaussian": 50 + 4 * (effect + random.normal(size=rows)),
            "binomial": (latent > 0.3) * 1,
            "poisson": random.poisson(np.exp(effect + 1)),
            "negative_binomial": random.poisson(np.exp(effect + 1) * random.gamma(2, 0.5, rows)),
            "ordinal": np.digitize(latent, [-0.5, 1]),
        }
    )


def test_the_brain_injury_fit_is_that_of_glmer(data):
    formula = "mort ~ I(age/10) + motor_score + pupil + (1|name)"
    fit = fk.fit(formula, data / "tbi.csv", site="name", quadrature=10)
    assert (fit.params.iloc[1], fit.bse.iloc[1]) == pytest.approx((0.3496515, 0.0156201), abs=2e-7)
    assert fit.random_sd.to_dict() == pytest.approx({"Intercept": 0.3191}, abs=5e-5)
    assert fit.llf == pytest.approx(-5212.075, abs=5e-4)
    assert fit.icc == pytest.approx(0.3191**2 / (0.3191**2 + np.pi**2 / 3), abs=1e-5)
    assert not fit.cautions


def test_the_school_fit_is_that_of_lmer(data):
    path, formula = data / "math_achieve.csv", "MathAch ~ SES + MEANSES"
    fit = fk.fit(f"{formula} + (1|School)", path, site="School", against="MathAch ~ SES + (1|School)")
    assert (fit.params["MEANSES"], fit.bse["MEANSES"]) == pytest.approx((3.67503735, 0.37766074), abs=1e-7)
    assert fit.random_sd.to_dict() == pytest.approx({"Intercept": 1.6408602, "Residual": 6.0843294})
    assert (fit.llf, fit.aic) == pytest.approx((-23284.289892, 46578.579784), abs=1e-5)
    assert fit.comparison.chi_square == pytest.approx(77.1997, abs=1e-4)
    plain = fk.fit(formula, path, site="School")
    assert plain.bse["MEANSES"] == pytest.approx(0.212, abs=5e-4)
    assert "Add (1 | School) to the formula" in plain.cautions[0]
    without = fk.fit("MathAch ~ SES", path, site="School", against="MathAch ~ SES + (1|School)")
    assert (without.comparison.chi_square, without.comparison.df) == pytest.approx((456.9351, 1), abs=1e-4)
    own = fk.fit(f"{formula} + (1|School)", path, by_site=True).random_effects.set_index("group")
    assert own.loc["1224", ["estimate", "std_error"]].tolist() == pytest.approx([-0.325788178, 0.78062398])


@pytest.mark.parametrize(
    ("terms", "errors", "sds", "likelihood"),
    [
        (
            "SES + Sex + Minority + (1 + SES + Minority | School)",
            [0.18540063, 0.11230683, 0.1623116, 0.24371073],
            [1.77586687, 0.46386412, 1.29497805, 5.96419204],
            -23187.332248,
        ),
        (
            "SES + (SES || School)",
            [0.19027832, 0.11839359],
            [2.20291675, 0.65117826, 6.06813695],
            -23320.331519,
        ),
    ],
)
def test_random_slopes_are_those_of_lmer(data, terms, errors, sds, likelihood):
    fit = fk.fit(f"MathAch ~ {terms}", data / "math_achieve.csv")
    np.testing.assert_allclose([*fit.bse, *fit.random_sd], [*errors, *sds], 1e-5)
    assert fit.llf == pytest.approx(likelihood, abs=1e-5)


def test_counts_and_a_singular_slope_are_those_of_glmer(data):
    fit = fk.fit(
        "los ~ hmo + white + C(type) + (1|site)", data / "medpar.csv", "poisson", "provnum", by_site=True
    )
    found = fit.params["hmo"], fit.bse["hmo"], fit.random_sd["Intercept"], *fit.random_effects.iloc[0, 2:]
    assert found == pytest.approx((-0.09073265, 0.025921239, 0.41165355, -0.21287527, 0.04919741), abs=1e-6)
    fit = fk.fit("mort ~ I(age/10) + pupil + (1 + I(age/10) | name)", data / "tbi.csv", site="name")
    assert (*fit.random_sd, fit.llf) == pytest.approx((0.223549, 0.025351, -5398.536075), abs=5e-6)
    assert "perfectly correlated" in fit.summary()


@pytest.mark.parametrize(
    ("file", "site", "formula"),
    [
        ("ist.csv.gz", "HOSPNUM", STROKE),
        ("burn1000.csv", "facility", "death ~ age + tbsa + inh_inj + race + flame + gender + (1 | site)"),
        ("indo_rct.csv", "site", "outcome ~ rx + risk + (1 | site)"),
    ],
)
def test_a_logistic_model_with_random_intercepts_takes_at_most_fifteen_exchanges(data, file, site, formula):
    fit = fk.fit(formula, data / file, site=site)
    assert fit.reached
    assert fit.exchanges <= 15


def log_density(family, y, predictor, own):
    if family == "binomial":
        return stats.bernoulli.logpmf(y, special.expit(predictor))
    if family == "ordinal":
        cuts = np.r_[-np.inf, own, np.inf]
        return np.log(stats.logistic.cdf(cuts[y + 1] - predictor) - stats.logistic.cdf(cuts[y] - predictor))
    if family == "poisson":
        return stats.poisson.logpmf(y, np.exp(predictor))
    return stats.nbinom.logpmf(y, np.exp(own[0]), special.expit(own[0] - predictor))


def assert_at_the_maximum(fit, likelihood, point, tolerance):
    """The fit has that function's value, no slope, and errors from its curvature."""
    assert fit.llf == pytest.approx(likelihood(point), abs=tolerance)
    covariance = np.linalg.inv(-approx_hess(point, likelihood, 1e-3))
    step = covariance @ approx_fprime(point, likelihood, 1e-4, centered=True)
    assert np.abs(step).max() < 10 * tolerance
    np.testing.assert_allclose(fit.bse, np.sqrt(np.diag(covariance))[: len(fit.bse)], 100 * tolerance)


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial", "ordinal"])
def test_the_fit_maximises_the_integral_on_a_fine_grid(family):
    table, grid = wards(count=12, most=12), np.linspace(-7, 7, 141)[:, None]
    fit = fk.fit(f"{family} ~ x + (1 | ward)", table, family, "hospital", quadrature=25)
    X = table[["x"]].to_numpy() if family == "ordinal" else np.column_stack([np.ones(len(table)), table["x"]])
    members, y = pd.get_dummies(table["ward"]).to_numpy(float), table[family].to_numpy()

    def likelihood(point):
        predictors = X @ point[: X.shape[1]] + point[-1] * grid
        logs = log_density(family, y, predictors, point[X.shape[1] : -1]) @ members + stats.norm.logpdf(grid)
        return (special.logsumexp(logs, axis=0) + np.log(0.1)).sum()

    assert_at_the_maximum(fit, likelihood, np.r_[fit.params, fit.random_sd], 1e-6)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_with_slopes_the_fit_maximises_laplaces_approximation(family):
    table = wards(count=12, slope=0.7)
    fit = fk.fit(f"{family} ~ x + (1 + x | ward)", table, family, "hospital")
    X, y = np.column_stack([np.ones(len(table)), table["x"]]), table[family].to_numpy()
    Z = (pd.get_dummies(table["ward"]).to_numpy(float)[:, :, None] * X[:, None]).reshape(len(y), -1)

    def likelihood(point):
        reach = Z @ np.kron(np.eye(12), [[point[-3], 0], point[-2:]])
        extra, u = np.exp(-point[2]) if family != "poisson" else 0, np.zeros(24)
        for _ in range(12):
            mean = np.exp(X @ point[:2] + reach @ u)
            hessian = np.eye(24) + reach.T * (mean * (1 + extra * y) / (1 + extra * mean) ** 2) @ reach
            u += np.clip(np.linalg.solve(hessian, (y - mean) / (1 + extra * mean) @ reach - u), -1, 1)
        rows = log_density(family, y, np.log(mean), point[2:3]).sum()
        return rows - (u @ u + np.linalg.slogdet(hessian)[1]) / 2

    factor = np.linalg.cholesky(fit.random.covariance)[np.tril_indices(2)]
    assert_at_the_maximum(fit, likelihood, np.r_[fit.params, factor], 1e-6)


def test_a_weighted_gaussian_fit_maximises_the_restricted_likelihood():
    table = wards(count=12)
    fit = fk.fit("gaussian ~ x + offset(w) + (1 | ward)", table, site="hospital", weights="w")
    X, y = np.column_stack([np.ones(len(table)), table["x"]]), table["gaussian"] - table["w"]
    together = np.equal.outer(*[table["ward"].to_numpy()] * 2)

    def fitted(sds):
        inverse = np.linalg.inv(sds[0] ** 2 * together + np.diag(sds[1] ** 2 / table["w"]))
        information = X.T @ inverse @ X
        params = np.linalg.solve(information, X.T @ inverse @ y)
        logs = (
            np.linalg.slogdet(information)[1]
            - np.linalg.slogdet(inverse)[1]
            + (len(y) - 2) * np.log(2 * np.pi)
        )
        return (logs + (y - X @ params) @ inverse @ (y - X @ params)) / 2, params, information

    best = optimize.minimize(
        lambda sds: fitted(sds)[0], [3, 5], method="Nelder-Mead", options={"xatol": 1e-6}
    )
    loss, params, information = fitted(best.x)
    np.testing.assert_allclose([*fit.random_sd, *fit.params, fit.llf], [*best.x, *params, -loss], 1e-5)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(information), 1e-4)


def test_in_a_balanced_cluster_trial_the_test_is_the_t_test_of_the_groups_means():
    random, ward = np.random.default_rng(0), np.repeat(np.arange(8), 6)
    table = pd.DataFrame(
        {"ward": ward, "arm": ward % 2, "y": random.normal(size=8)[ward] + random.normal(size=48)}
    )
    line = fk.fit("y ~ arm + (1 | site)", table, site="ward").table().loc["arm"]
    means = table.groupby("ward")["y"].mean()
    test = stats.ttest_ind(means[1::2], means[::2])
    assert line[["statistic", "df", "p_value"]].tolist() == pytest.approx([test.statistic, 6, test.pvalue])


def test_counts_of_successes_are_their_rows():
    table = wards()
    counts = table.groupby(["hospital", "ward", "arm"])["binomial"].agg(["sum", "size"]).reset_index()
    rows = fk.fit("binomial ~ arm + (1 | ward)", table, site="hospital")
    joined = fk.fit("cbind(sum, size - sum) ~ arm + (1 | ward)", counts, site="hospital")
    np.testing.assert_allclose(
        [*joined.params, *joined.bse, joined.icc], [*rows.params, *rows.bse, rows.icc], 1e-6
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("effects", ["1", "1 + x"])
def test_any_split_that_keeps_groups_whole_gives_the_same_fit(seed, family, effects):
    table, random = wards(seed), np.random.default_rng(seed)
    formula, shuffled = f"{family} ~ x + arm + ({effects} | ward)", table.sample(frac=1, random_state=seed)
    files = [part for _, part in shuffled.groupby(random.integers(5, size=24)[shuffled["ward"]])]
    first, *others = (
        fk.fit(formula, d, family, s) for d, s in ((table, None), (table, "ward"), (files, None))
    )
    for fit in others:
        for name in ("params", "bse", "random_sd", "llf"):
            np.testing.assert_allclose(getattr(fit, name), getattr(first, name), 1e-6, 1e-8)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_a_variance_of_zero_is_named_and_gives_the_plain_fit(family):
    one = wards(count=3, sd=0)
    table = pd.concat([one.assign(ward=number) for number in range(6)])
    fit, plain = (fk.fit(f"{family} ~ x{term}", table, family, "ward") for term in (" + (1 | ward)", ""))
    assert (fit.random_sd["Intercept"], fit.icc) == (0, 0)
    assert "variance of Intercept between the groups is estimated as zero" in fit.summary()
    np.testing.assert_allclose([*fit.params, *fit.bse], [*plain.params, *plain.bse], 1e-6)


@pytest.mark.parametrize(("family", "scale"), [("gaussian", 1e4), ("poisson", 1e6)])
def test_groups_that_are_known_almost_exactly_give_the_spread_of_their_levels(family, scale):
    random, ward = np.random.default_rng(0), np.repeat(np.arange(20), 50)
    levels = random.normal(size=20)
    exact = family == "gaussian"
    y = (
        levels[ward] + random.normal(size=1000) / scale
        if exact
        else random.poisson(scale * np.exp(levels[ward]))
    )
    fit = fk.fit("y ~ (1 | ward)", pd.DataFrame({"y": y, "ward": ward}), family)
    sd = levels.std(ddof=exact)
    assert (fit.random_sd["Intercept"], fit.bse["Intercept"]) == pytest.approx((sd, sd / 20**0.5), 1e-3)


def test_a_saved_model_predicts_for_a_new_group_and_for_a_known_one(tmp_path):
    table = wards()
    fit = fk.fit("poisson ~ x + (1 + x | site)", table, "poisson", "ward", by_site=True)
    fit.save(tmp_path)
    saved, new = fk.load(tmp_path), pd.DataFrame({"x": [-1.0, 2.0], "ward": [3, 99]})
    X = np.column_stack([[1, 1], new["x"]])
    typical = np.exp(X @ fit.params)
    np.testing.assert_allclose(saved.predict(new[["x"]]), typical)
    variance = np.diag(X @ fit.random.covariance @ X.T)
    np.testing.assert_allclose(saved.predict(new, group="average"), typical * np.exp(variance / 2))
    own = fit.random_effects.query("group == '3'")["estimate"]
    np.testing.assert_allclose(saved.predict(new, group="own"), typical * np.exp([X[0] @ own, 0]))
    pd.testing.assert_frame_equal(saved.table(), fit.table())
    pd.testing.assert_series_equal(saved.random_sd, fit.random_sd)
    with pytest.raises(fk.InputError, match="no column ward"):
        saved.predict(new[["x"]], group="own")
    with pytest.raises(fk.InputError, match="--by-site"):
        fk.fit("poisson ~ x + (1 | site)", table, "poisson", "ward").predict(new, group="own")


def test_a_site_that_is_left_out_is_predicted_as_a_new_one():
    table, formula = wards(), "binomial ~ x + (1 | ward)"
    scores = fk.fit(formula, table, site="hospital", validate=True).validation.by_site
    left_out = table["hospital"] == "h1"
    expected = fk.fit(formula, table[~left_out]).predict(table[left_out]).mean()
    assert scores.loc["h1", "predicted"] == pytest.approx(expected)


def test_standardised_risks_are_averaged_over_the_groups_too():
    table = wards()
    fit = fk.fit("binomial ~ x + arm + (1 | ward)", table, site="hospital", effect="arm")
    risks = [fit.predict(table.assign(arm=arm), group="average").mean() for arm in ("control", "drug")]
    np.testing.assert_allclose(fit.effect["estimate"].iloc[:3], [*risks, risks[1] - risks[0]])
    table["arm"] = np.where(table["ward"] % 2, "drug", "control")
    linear = fk.fit("gaussian ~ x + arm + (1 | ward)", table, site="hospital", effect="arm")
    names, line = ["estimate", "std_error", "p_value"], linear.table().loc["arm[T.drug]"]
    np.testing.assert_allclose(linear.effect.loc["difference", names], line[names], 1e-6)
    assert linear.wald().loc["arm", "p_value"] == pytest.approx(line["p_value"])


def test_imputed_fits_keep_the_spread_between_sites():
    table, formula = wards(most=60), "gaussian ~ x + arm + (1 | site)"
    whole = fk.fit(formula, table, site="ward")
    fit = fk.fit(formula, table.assign(x=table["x"].mask(table.index % 5 == 0)), site="ward", impute=5)
    np.testing.assert_allclose(fit.random_sd, whole.random_sd, 0.05)
    assert (abs(fit.params - whole.params) < whole.bse).all()
    assert fit.table().loc["Intercept", "df"] < whole.table().loc["Intercept", "df"] < 30


def test_the_command_line_and_the_report_show_the_spread(tmp_path, capsys):
    wards().to_csv(path := tmp_path / "wards.csv", index=False)
    formula, out = "gaussian ~ x + (1 + x | ward)", tmp_path / "out"
    assert not main(["fit", str(path), "--site", "ward", "--formula", formula, "--json", "--out", str(out)])
    found, fit = json.loads(capsys.readouterr().out), fk.fit(formula, path)
    assert found["random_sd"] == pytest.approx(fit.random_sd.to_dict())
    assert found["icc"] == pytest.approx(fit.icc)
    page = (out / "report.html").read_text()
    assert "Random effects" in page
    assert f"{fit.random_sd['x']:.3f}"[:-1] in page
    assert "ntraclass correlation" in page


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("gaussian ~ x + (1 | arm)", {}, "occurs at several sites"),
        ("gaussian ~ x + (1 | ward) + (1 | hospital)", {}, "one grouping"),
        ("gaussian ~ x + (1 | hospital/ward)", {}, "two levels"),
        ("gaussian ~ (1 + x | ward)", {}, "add x as a term"),
        ("gaussian ~ x * (1 | ward)", {}, "term of its own"),
        ("gaussian ~ x + 1 | ward", {}, "in brackets"),
        ("gaussian ~ x + (1 | )", {}, "after a bar"),
        ("gaussian ~ x + (1 | nowhere)", {}, "no column nowhere"),
        ("gaussian ~ x + (1 | ward) + (x | ward)", {}, "two random effects"),
        ("gaussian ~ arm + (arm || ward)", {}, r"I\(arm == 'drug'\)"),
        ("gaussian ~ site + (1 | site)", {}, "already gives each site"),
        ("binomial ~ arm + (1 | x)", {}, "too few"),
        ("gaussian ~ x + (1 | site)", {"site": None}, "--site"),
        ("gaussian ~ x + (1 | ward)", {"errors": "robust"}, "already allow"),
        ("gaussian ~ x + (1 | ward)", {"l2": 0.1}, "--l2"),
        ("gaussian ~ x + (1 | ward)", {"method": "lbfgs"}, "only Newton"),
        ("gaussian ~ x + (1 | ward)", {"against": "gaussian ~ (1 | site)"}, "not among"),
        ("binomial ~ x + (1 | ward)", {"quadrature": 0}, "from 1 to"),
        ("binomial ~ x", {"quadrature": 5}, "needs a random effect"),
        ("Surv(w, binomial) ~ x + (1 | ward)", {}, "takes no random effects"),
    ],
)
def test_a_model_that_cannot_be_fitted_is_refused_with_its_cause(formula, options, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.fit(formula, wards(), **{"site": "hospital", **options})


def test_sites_may_number_their_own_groups():
    table = wards()
    numbered = table.assign(ward=table["ward"] // 4).rename(columns={"ward": "ward number"})
    own = fk.fit("gaussian ~ . + (1 | site:`ward number`)", numbered.iloc[:, [0, 1, 2, 5]], site="hospital")
    np.testing.assert_allclose(own.bse, fk.fit("gaussian ~ (1 | ward) + x", table).bse)


@pytest.mark.parametrize("effects", ["1", "1 + x"])
@pytest.mark.parametrize("scale", [3, 100])
def test_groups_that_differ_far_more_than_their_rows_take_few_exchanges(effects, scale):
    random, table = np.random.default_rng(0), wards()
    intercepts, slopes = random.normal(0, scale, (2, 24))[:, table["ward"]]
    table["y"] = intercepts + slopes * table["x"] * (effects != "1") + random.normal(size=len(table))
    fit = fk.fit(f"y ~ x + ({effects} | ward)", table)
    np.testing.assert_allclose(fit.random_sd, [scale] * (len(fit.random_sd) - 1) + [1], 0.4)
    assert fit.exchanges <= 20


@pytest.mark.parametrize("seed", range(6))
def test_slopes_may_vary_where_intercepts_do_not(seed):
    fit = fk.fit("gaussian ~ x + (1 + x | ward)", wards(seed, sd=0))
    assert fit.random_sd["Intercept"] < fit.random_sd["x"]
    assert fit.exchanges <= 15


def test_an_ordinal_model_needs_no_term():
    table = wards().assign(two=lambda rows: rows["binomial"])
    ordinal, logistic = (fk.fit("two ~ (1 | ward)", table, family) for family in ("ordinal", "binomial"))
    np.testing.assert_allclose(
        [*-ordinal.params, *ordinal.bse, ordinal.icc], [*logistic.params, *logistic.bse, logistic.icc]
    )
    empty = fk.fit("ordinal ~ 1", table, "ordinal", against="ordinal ~ x")
    np.testing.assert_allclose(empty.predict(table[:1]).iloc[0], np.bincount(table["ordinal"]) / len(table))
    assert empty.comparison.chi_square == pytest.approx(
        2 * (fk.fit("ordinal ~ x", table, "ordinal").llf - empty.llf)
    )
    assert "0|1" in empty.summary()


def test_separation_is_named_in_a_mixed_model():
    table = wards().assign(binomial=lambda rows: rows["binomial"] * (rows["arm"] == "drug"))
    fit = fk.fit("binomial ~ x + arm + (1 | ward)", table, site="hospital")
    assert (fit.status, fit.unbounded) == ("separated", ["arm[T.drug]"])


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "negative_binomial", "ordinal"])
def test_sites_that_plainly_differ_are_named_with_the_term_to_add(family):
    def differ(table, terms="x", **options):
        fit = fk.fit(f"{family} ~ {terms}", table, family, "ward", **options)
        return any("(1 | ward)" in caution for caution in fit.cautions)

    assert differ(table := wards(sd=1, most=60))
    assert not differ(table, "x + (1 | ward)")
    assert not differ(table, errors="cluster")
    assert not any(differ(wards(seed, sd=0, slope=0)) for seed in range(3))
