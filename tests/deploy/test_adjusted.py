"""Effects, propensity weights and imputation at real sites, under the default guards."""

import re

import numpy as np
import pandas as pd
import pytest
from deploy.simulated import network_of, refusal
from tables.oracles import heart, patients, read

import fedkeel as fk
from fedkeel.errors import Refused
from fedkeel.tables.agree.agreement import agree
from fedkeel.tables.agree.gaps import agree_gaps
from fedkeel.tables.imputation.tasks import Impute
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study

TABLE = patients(360, sites=12).drop(columns=["stage", "time", "day"])
TABLE["arm"] = (0.5 * TABLE["x"] > np.random.default_rng(1).logistic(size=len(TABLE))) * 1
TABLE.loc[:1, "site"] = "s900"  # a hospital of two patients


def sites(folder, table=TABLE):
    """Three sites, each of several hospitals."""
    parts = table.groupby(table["site"].str[1:].astype(int) % 3)
    return network_of(folder, {f"site{number}": rows for number, rows in parts}, site_column="site")


def lacking(column, rows, table=TABLE):
    return table.assign(**{column: table[column].mask(table.index.isin(rows))})


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("binomial ~ group * x + z", {"effect": "group"}),
        ("gaussian ~ arm + x", {"effect": "arm", "site_intercepts": True}),
        (
            "poisson ~ arm + x",
            {"effect": "arm", "site_intercepts": True, "errors": "robust", "family": "poisson"},
        ),
        ("binomial ~ arm", {"propensity": "arm ~ x + z + group"}),
        ("gaussian ~ arm + z", {"propensity": "arm ~ x + group", "estimand": "att", "errors": "cluster"}),
    ],
)
def test_real_sites_give_the_effect_that_the_files_do(tmp_path, formula, options):
    real, files = (
        fk.fit(formula, sites(tmp_path).connect(), **options),
        fk.fit(formula, TABLE, site="site", **options),
    )
    assert real.secure_sums
    pd.testing.assert_frame_equal(real.effect, files.effect, rtol=1e-5)
    if "propensity" in options:
        pd.testing.assert_frame_equal(real.balance, files.balance, rtol=1e-6)


def test_a_value_that_nobody_had_cannot_single_out_a_patient(tmp_path):
    """As the arms are, the term is x alone. Were everyone treated, it would also hold the oldest control."""
    table = TABLE.assign(z=TABLE["z"].mask(TABLE.index == TABLE.query("arm == 0").index[5], 99))
    formula = "gaussian ~ arm + I(x + maximum(z - 90 - 100 * (1 - arm), 0) * 1e6)"
    fit = fk.fit(formula, sites(tmp_path, table).connect(), effect="arm")
    assert fit.reached
    assert fit.effect is None
    assert "one patient" in fit.refused["effect"]


def test_the_weight_of_a_lone_event_in_an_arm_is_not_summed(tmp_path):
    """It would be that patient's predicted chance of treatment, to sixteen digits."""
    first = TABLE.query("arm == 1").index[0]
    network = sites(
        tmp_path, TABLE.assign(binomial=TABLE["binomial"].where(TABLE["arm"] == 0, TABLE.index == first) * 1)
    )
    assert "a cell of one person" in refusal(network, "binomial ~ arm", propensity="arm ~ x + z")


def test_a_weight_that_dwarfs_the_others_is_not_summed(tmp_path):
    table = TABLE.assign(arm=(2 * TABLE["x"] > np.random.default_rng(1).logistic(size=len(TABLE))) * 1)
    table.loc[5, ["x", "arm"]] = -5, 1
    assert "one patient" in refusal(sites(tmp_path, table), "gaussian ~ arm", propensity="arm ~ x")


def test_the_heart_study_is_imputed_at_its_four_sites(data, tmp_path):
    tables = {path.stem: read(path) for path in heart(data)}
    tables["switzerland"] = tables["switzerland"].drop(columns="chol")
    formula = "disease ~ age + sex + C(cp) + trestbps + chol + thalach + exang + oldpeak"
    fit = fk.fit(
        formula, network_of(tmp_path, tables).connect(), missing={"chol": 0, "trestbps": 0}, impute=20
    )
    assert (fit.rows, fit.secure_sums) == (920, True)
    assert fit.exchanges <= 100
    assert fit.params["oldpeak"] == pytest.approx(0.5362, abs=0.04)  # a site's secret differs from run to run
    assert fit.bse["oldpeak"] == pytest.approx(0.1029, rel=0.1)


def test_a_real_site_draws_from_its_own_secret_and_not_from_the_seed(tmp_path):
    table = lacking("x", range(0, 360, 4))
    (tmp_path / "other").mkdir()
    network, options = sites(tmp_path, table), {"impute": 2, "effect": "arm"}
    first, again = (fk.fit("gaussian ~ arm + x", network.connect(), seed=seed, **options) for seed in (0, 1))
    other = fk.fit("gaussian ~ arm + x", sites(tmp_path / "other", table).connect(), seed=0, **options)
    np.testing.assert_allclose(first.effect["estimate"], again.effect["estimate"], rtol=1e-9)
    assert abs(first.params["x"] - other.params["x"]) > 1e-6


def test_the_analyst_is_told_nothing_of_the_imputations_models(tmp_path):
    federation = sites(tmp_path, lacking("x", range(0, 360, 4))).connect()
    design = agree(federation, agree_gaps(federation, Study.of("gaussian ~ arm + x")).study)
    assert federation.ask(Impute((design.for_sites.json,), 2, 0).client) == (0,)


def test_a_lone_patient_with_a_missing_value_is_not_exposed(tmp_path):
    """Two imputations would differ by that patient's row alone. So it is left out, and guarded as usual."""
    network = sites(tmp_path, lacking("x", [7], lacking("z", range(0, 360, 4))))
    fit = fk.fit("gaussian ~ x + z", network.connect(), impute=2)
    assert (fit.rows, list(fit.imputed)) == (359, ["z"])
    assert "by subtraction" in refusal(network, "gaussian ~ z", impute=2)


def test_a_site_itself_refuses_to_impute_for_a_lone_patient(tmp_path):
    table = lacking("x", [7])
    study = agree_gaps(open_sites(table), Study.of("gaussian ~ x + z")).study
    with pytest.raises(Refused, match="fewer than 10 rows lack x"):
        agree(sites(tmp_path, table).connect(), study)


def test_a_few_patients_with_a_missing_value_have_a_way_forward(tmp_path):
    network = sites(tmp_path, lacking("x", range(5, 10), lacking("z", range(0, 360, 4))))
    assert 'leave out the rows that lack it with --where "notna(x)"' in refusal(
        network, "gaussian ~ x + z", impute=2
    )
    assert fk.fit("gaussian ~ x + z", network.connect(), impute=2, where="notna(x)").rows == 355


def test_two_patterns_that_differ_by_one_patient_are_refused(tmp_path):
    network = sites(tmp_path, lacking("x", range(40), lacking("z", range(41))))
    reason = refusal(network, "gaussian ~ x + z", impute=2)
    assert "whether x is missing" in reason
    advised = re.search(r'--where "(.*?)"', reason)[1]
    assert fk.fit("gaussian ~ x + z", network.connect(), impute=2, where=advised).rows in (319, 320)


def test_a_level_that_one_patient_alone_is_given_is_not_summed(tmp_path):
    rare = TABLE.assign(rare=(TABLE.index % 16 == 0) * 1)
    network = sites(tmp_path, lacking("rare", range(1, 32, 2), rare))
    assert "would set a patient apart" in refusal(network, "gaussian ~ rare + x", impute=20)


def test_a_threshold_that_one_imputed_value_alone_passes_is_not_summed(tmp_path):
    network = sites(tmp_path, lacking("x", range(1, 64, 2)))
    assert "I(x > 2.2)" in refusal(network, "gaussian ~ I(x > 2.2) + z", impute=20)
    assert fk.fit("gaussian ~ x + I(x**2) + x:arm", network.connect(), impute=20).reached


def test_imputation_needs_secure_sums(tmp_path):
    network = network_of(tmp_path, {"a": TABLE[:180], "b": TABLE[180:]})
    with pytest.raises(fk.InputError, match="needs secure sums"):
        fk.fit("gaussian ~ x", network.connect(), impute=2)
