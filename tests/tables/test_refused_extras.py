"""Extras of a fit at real sites: those that are refused, those that need own figures, and dry runs."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from deploy.hospitals import written
from deploy.simulated import network_of
from tables.oracles import patients

import fedkeel as fk
from fedkeel import report
from fedkeel.cli import main
from fedkeel.privacy.limits import Limits

FORMULA = "binomial ~ x + z"
OWN_FIGURES = Limits(own_figures=True)


def hospitals(*sizes):
    rows, ends = patients(sum(sizes)).drop(columns="site"), np.cumsum(sizes)
    return {f"h{i}": rows[end - size : end] for i, (size, end) in enumerate(zip(sizes, ends, strict=True))}


def test_a_refused_extra_is_named_everywhere_and_the_fit_stands(tmp_path):
    tables = hospitals(2, 100, 120)
    against = f"{FORMULA} + I(x > {np.sort(pd.concat(tables).x)[-2]})"
    fit = fk.fit(FORMULA, network_of(tmp_path, tables).connect(), by_site=True, against=against)
    pd.testing.assert_series_equal(fit.params, fk.fit(FORMULA, tables).params)
    assert list(fit.refused) == ["against", "by_site"]
    assert "--own-figures" in fit.refused["by_site"]
    assert (fit.by_site, fit.comparison, fit.secure_sums) == (None, None, True)
    assert (fit.to_dict()["refused"], fit.to_dict()["secure_sums"]) == (fit.refused, True)
    assert "The sites refused by_site" in fit.summary()
    assert "The sites refused by_site" in report.fit_report(fit, tmp_path / "page.html").read_text()
    fit.save(tmp_path / "saved")
    assert fk.load(tmp_path / "saved").refused == fit.refused


@pytest.mark.parametrize(("sizes", "hidden"), [((1, 60, 70, 80), 2), ((4, 5, 6, 7, 70, 80), 4)])
def test_own_estimates_come_from_the_hospitals_that_can_be_shown_apart(tmp_path, sizes, hidden):
    """One patient would be the total less the others, so the next smallest hospital is hidden too."""
    tables = hospitals(*sizes)
    there = fk.fit(FORMULA, network_of(tmp_path, tables, limits=OWN_FIGURES).connect(), by_site=True).by_site
    here, shown = fk.fit(FORMULA, tables, by_site=True).by_site, there["site"] >= f"h{hidden}"
    np.testing.assert_allclose(there[shown][["rows", "estimate"]], here[shown][["rows", "estimate"]])
    assert set(there[~shown]["note"]) == {"too few rows in a cell"}
    assert there[~shown]["rows"].isna().all()


def test_clustered_errors_work_from_totals(tmp_path):
    tables = hospitals(1, 2, 30, 40, 50, 60)
    there = fk.fit(FORMULA, network_of(tmp_path, tables).connect(), errors="cluster")
    np.testing.assert_allclose(there.table(), fk.fit(FORMULA, tables, errors="cluster").table(), rtol=1e-9)


def test_a_site_that_is_left_out_still_masks_and_gives_no_rows(tmp_path):
    tables = hospitals(50, 60, 70, 80)
    fit = fk.fit(FORMULA, network_of(tmp_path, tables).connect(exclude=["h1"]))
    assert (fit.rows, fit.excluded_sites, fit.sites) == (200, ["h1"], ["h0", "h2", "h3"])


def test_a_model_too_steep_to_answer_is_a_named_result(tmp_path):
    sites = network_of(tmp_path, hospitals(60, 70, 80)).connect()
    fit = fk.fit("poisson ~ x + z", sites, "poisson", method=fk.GradientDescent(step=300), rounds=3)
    assert fit.status == "steep"
    assert "one patient would carry" in fit.message


def test_separation_at_real_sites_is_no_fit_and_says_where_to_look(tmp_path):
    sites = network_of(tmp_path, hospitals(60, 70, 80)).connect()
    fit = fk.fit("I(x > 0) ~ x + z", sites)
    assert fit.status in ("separated", "steep")
    assert "perfectly" in fit.message
    assert fit.exchanges < 120


def test_a_dry_run_foresees_what_only_two_requests_together_expose_and_spends_nothing(tmp_path, capsys):
    tables = hospitals(60, 70, 80)
    low, high = np.sort(pd.concat(tables).x)[100:102]
    first, second = (f"gaussian ~ I(x <= {cut})" for cut in (low, high))
    sites = [*map(str, written(tmp_path, **tables)), "--keep-sites", str(tmp_path / "kept"), "--dry-run"]
    assert main(["fit", *sites, "--formula", first, "--against", second, "--by-site", "--json"]) == 2
    assert list(json.loads(capsys.readouterr().out)["refused"]) == ["against", "by_site"]
    assert main(["fit", *sites, "--formula", second, "--by-site", "--own-figures"]) == 0
    assert main(["describe", *sites, "--by", "group"]) == 0
    assert main(["describe", *sites, "--by", "site"]) == 2
    assert main(["fit", *sites, "--formula", "Surv(day, event) ~ x", "--shared-baseline"]) == 2
    assert "--shared-baseline" in capsys.readouterr().out
    batches = ["--method", "fedavg", "--step", "0.1", "--batch-size", "2"]
    assert main(["fit", *sites, "--formula", first, *batches]) == 2
    assert "a batch" in capsys.readouterr().out
    assert not list(tmp_path.glob("kept/**/release-*"))


@pytest.mark.parametrize(
    ("formula", "flags", "refused"),
    [
        ("gaussian ~ event + poly(z, 2)", ["--effect", "z=30,60"], []),
        ("gaussian ~ event", ["--propensity", "event ~ scale(x) + group"], []),
        ("gaussian ~ event", ["--propensity", "event ~ x + I(z > 79.9)"], None),
        ("gaussian ~ x + gappy", ["--impute", "2"], []),
        ("gaussian ~ x + (1 | site)", ["--by-site"], ["by_site"]),
        ("Surv(day, event) ~ x", ["--curves", "5", "--curves-by", "group", "--test-hazards"], []),
        ("Surv(day + 1, event) ~ x", ["--risk-at", "5", "--validate"], ["risk_at", "validation"]),
        ("Surv(day, event) ~ x", ["--curves", "5", "--curves-by", "lone"], ["curves"]),
    ],
)
def test_a_dry_run_says_what_the_fit_then_meets(tmp_path, capsys, formula, flags, refused):
    tables = {
        name: rows.assign(
            gappy=rows.z.where(rows.index % 9 > 0), lone=rows.index == 0, z=rows.z.where(rows.index != 7, 80)
        )
        for name, rows in hospitals(60, 70, 80).items()
    }
    files = list(map(str, written(tmp_path, **tables)))
    assert main(["fit", *files, "--formula", formula, *flags, "--dry-run", "--json"]) == 2 * (refused != [])
    foreseen = json.loads(capsys.readouterr().out)
    pairs = zip(flags, [*flags[1:], "--"], strict=True)
    options = {k[2:].replace("-", "_"): v.startswith("--") or v for k, v in pairs if k.startswith("--")}
    options |= {name: [float(options[name])] for name in options.keys() & {"curves", "risk_at"}}
    options |= {"impute": 2} if "impute" in options else {}
    sites = network_of(tmp_path, tables).connect()
    if refused is None:
        with pytest.raises(fk.InputError, match=re.escape(foreseen["refusals"]["h0"][0])):
            fk.fit(formula, sites, **options)
    else:
        assert foreseen["refused"] == fk.fit(formula, sites, **options).refused
        assert list(foreseen["refused"]) == refused
