"""Mixed models at real sites, under the default guards."""

import numpy as np
import pandas as pd
import pytest
from deploy.simulated import network_of, refusal
from tables import oracles, test_mixed

import fedkeel as fk
from fedkeel.privacy.limits import Limits

OPEN = Limits(own_figures=True)


def wards(seed=0):
    """With three more of a single patient."""
    table = test_mixed.wards(seed)
    return pd.concat([table, test_mixed.wards(seed + 1)[:3].assign(ward=[24, 25, 26])], ignore_index=True)


def hospitals(table):
    return {name: rows.drop(columns="hospital") for name, rows in table.groupby("hospital")}


@pytest.mark.parametrize(
    ("formula", "family", "site"),
    [
        ("binomial ~ x + arm + (1 | site)", None, "ward"),
        ("gaussian ~ x + (1 + x | ward)", None, "ward"),
        ("poisson ~ x + (1 + x | ward)", "poisson", None),
        ("ordinal ~ x + (1 | site)", "ordinal", None),
    ],
)
def test_real_sites_with_tiny_hospitals_give_the_fit_of_their_files(tmp_path, formula, family, site):
    tables = hospitals(wards(seed=2))
    real = fk.fit(formula, network_of(tmp_path, tables, site_column=site).connect(), family)
    files = fk.fit(formula, tables, family, site)
    assert real.secure_sums
    assert real.random_effects is None
    for name in ("params", "bse", "random_sd", "icc"):
        np.testing.assert_allclose(getattr(real, name), getattr(files, name), 1e-5, 1e-8)


def test_the_stroke_trials_hospitals_need_no_waiver_after_a_plain_fit(tmp_path, data):
    table = oracles.read(data / "ist.csv.gz")[["HOSPNUM", "ID14", "RXASP", "AGE", "RCONSC"]]
    tables = {f"part{number}": rows for number, rows in table.groupby(table["HOSPNUM"] % 3)}
    sites, formula = (
        network_of(tmp_path, tables, site_column="HOSPNUM").connect(),
        "ID14 ~ RXASP + AGE + RCONSC",
    )
    plain = fk.fit(formula, sites)
    assert "Add (1 | HOSPNUM)" in plain.cautions[0]
    real, files = (fk.fit(f"{formula} + (1 | HOSPNUM)", each) for each in (sites, table))
    np.testing.assert_allclose([*real.params, *real.random_sd], [*files.params, *files.random_sd], 1e-6)
    assert real.exchanges <= plain.exchanges + 2


def test_a_groups_own_effect_is_a_sites_own_figure(tmp_path):
    tables, formula = hospitals(wards()), "gaussian ~ x + (1 | site)"
    (tmp_path / "open").mkdir()
    closed = fk.fit(formula, network_of(tmp_path, tables, site_column="ward").connect(), by_site=True)
    assert closed.random_effects is None
    assert "--own-figures" in closed.refused["by_site"]
    sites = network_of(tmp_path / "open", tables, site_column="ward", limits=OPEN).connect()
    real, files = (fk.fit(formula, d, site=s, by_site=True) for d, s in ((sites, None), (tables, "ward")))
    shown = real.random_effects.set_index("group")["estimate"]
    assert 0 < len(shown) < 24
    assert wards()["ward"].value_counts()[shown.index.astype(int)].min() >= 5
    np.testing.assert_allclose(shown, files.random_effects.set_index("group")["estimate"][shown.index], 1e-6)


def test_the_effects_of_groups_within_a_hospital_never_leave_it(tmp_path):
    sites = network_of(tmp_path, hospitals(wards()), limits=OPEN).connect()
    assert "single patients" in fk.fit("gaussian ~ x + (1 | ward)", sites, by_site=True).refused["by_site"]


def test_the_only_group_of_one_patient_is_withheld_or_refused(tmp_path):
    table = wards().groupby("ward").filter(lambda rows: len(rows) > 1)
    network = network_of(tmp_path, hospitals(pd.concat([table, table[:1].assign(ward=99, x=0.3)])))
    formula = "gaussian ~ x + (1 | ward)"
    assert "--accept withheld-rows" in refusal(network, formula)
    fit = fk.fit(formula, network.connect(), accept="withheld-rows")
    assert fit.rows_withheld == 1
    np.testing.assert_allclose(fit.params, fk.fit(formula, table).params)


def test_a_column_that_joins_only_two_patients_is_refused(tmp_path):
    table = wards().assign(visit=lambda rows: np.maximum(rows.index, 1))
    assert "so few rows" in refusal(network_of(tmp_path, hospitals(table)), "gaussian ~ x + (1 | visit)")


def test_two_groupings_that_differ_in_one_patient_are_not_both_answered(tmp_path):
    table = wards().assign(other=lambda rows: np.where(rows.index == 0, 4, rows["ward"]))
    network = network_of(tmp_path, hospitals(table))
    assert fk.fit("gaussian ~ x + (1 | ward)", network.connect()).reached
    assert "earlier request" in refusal(network, "gaussian ~ x + (1 | other)")


def test_groups_that_span_real_sites_are_refused(tmp_path):
    with pytest.raises(fk.InputError, match="occurs at several sites"):
        fk.fit("gaussian ~ x + (1 | arm)", network_of(tmp_path, hospitals(wards())).connect())
