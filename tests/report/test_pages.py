import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedkeel as fk
from fedkeel import report

SITES = ["<script>a()</script>", "$\\bad{$ & co", '_東京 "x" {{7*7}}', "</svg><img src=x>"]
LEVEL = "<b>$1-$2"
TAGS = re.compile(
    "html|head|meta|title|style|body|header|main|footer|h1|h2|p|ul|li|dl|div|dt|dd|details|summary|table|"
    "thead|tbody|tr|th|td|figure|figcaption|svg|defs|g|path|text|use|clipPath|rect|image|pattern"
)


def patients(sites, rows):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"site": np.repeat(sites, rows)})
    frame["dose"] = generator.normal(700, 90, len(frame)).round(5)
    frame["band"] = generator.choice(["$0", LEVEL], len(frame))
    risk = (frame.dose - 700) / 90 + (frame.band == LEVEL) / 2
    frame["ill"] = (generator.logistic(size=len(frame)) < risk).astype(int)
    frame["days"] = (100 * generator.exponential(np.exp(-risk))).round(5)
    return frame


FRAME = patients(SITES, 60)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    fit = fk.fit("ill ~ dose + band", FRAME, site="site", by_site=True, validate=True)
    options = {"by_site": True, "test_hazards": True, "curves": [20, 60, 150], "curves_by": "band"}
    cox = fk.fit("Surv(days, ill) ~ dose + band", FRAME, site="site", **options)
    separated = fk.fit("ill ~ dose", FRAME.assign(ill=FRAME.dose > 700), site="site")
    many = fk.fit("days ~ dose", patients(np.arange(466), 8), site="site", by_site=True)

    clients = {
        site: (np.c_[rows.dose / 90 - 7.8, rows.band == LEVEL], rows.ill)
        for site, rows in FRAME.groupby("site")
    }
    problem, method = fk.glm(clients), fk.Scaffold(step=9, local_steps=8, controls="lagged")
    run = fk.run(problem, method, 12, validation=clients, test=clients, engine="eager")
    verdict = fk.stability(problem, method)
    chart = verdict.map(steps=[0.1, 1, 9], local_steps=[1, 8])
    methods = {SITES[0]: fk.grid(fk.FedAvg, step=[1, 2], local_steps=[1, 4]), SITES[2]: fk.Newton()}
    comparison = fk.compare(problem, methods, 8, seeds=2)
    return {
        "fit": report.fit_report(fit, folder / "fit.html"),
        "cox": report.fit_report(cox, folder / "cox.html"),
        "separated": report.fit_report(separated, folder / "separated.html"),
        "many": report.fit_report(many, folder / "new" / "many.html"),
        "run": report.run_report(run, folder / "run.html"),
        "stability": report.stability_report(verdict, folder / "stability.html", chart, run),
        "comparison": comparison.report(folder),
    }


@pytest.fixture(scope="module")
def seen(pages, browse):
    wanted = [(name, width) for name in pages for width in (1100, 390)]
    return dict(zip(wanted, browse([(pages[name], width) for name, width in wanted]), strict=True))


def test_a_page_has_its_verdict_on_top_and_needs_no_other_file(seen):
    for page in seen.values():
        assert page["verdict"].endswith(".")
        assert page["verdictBottom"] < 500
        assert not page["fetched"]
        assert min(page["figures"]) > 30


def test_nothing_is_cut_off_on_a_desktop_or_a_phone(seen):
    for name, page in seen.items():
        assert (name, page["overflow"], page["cutOff"]) == (name, 0, [])


def test_names_stay_text_in_tables_and_in_plots(seen):
    for page in seen.values():
        assert all(map(TAGS.fullmatch, page["tags"]))
        assert not [name for name in page["attributes"] if name.startswith("on") or name == "src"]
    for name in ("fit", "cox", "run", "stability", "comparison"):
        assert set(SITES) <= set(seen[name, 1100]["cells"])
    for name in ("fit", "cox", "stability"):
        assert set(SITES) <= set(seen[name, 1100]["labels"])
    assert {f"band[T.{LEVEL}]", f"band={LEVEL}"} <= set(seen["cox", 1100]["labels"])
    assert {SITES[0], SITES[2]} <= set(seen["comparison", 1100]["labels"])


def test_each_page_has_its_sections(seen):
    def headings(name):
        return " | ".join(seen[name, 1100]["headings"])

    assert (
        headings("fit")
        == "Coefficients | Each site's own estimate | Validation | Rows | Method | Convergence"
    )
    assert "Survival | Proportional hazards" in headings("cox")
    assert headings("run") == "Held-out scores | Convergence | Diagnostics | Sites"
    assert (
        headings("stability") == "From the start | Convergence | Diagnostics | Stability map | Modes | Sites"
    )
    assert headings("comparison") == "At equal budgets | Tuning | Each site alone | All runs"


def test_a_page_of_466_sites_names_them_all_and_stays_short(pages, seen):
    page = seen["many", 1100]
    assert set(map(str, range(466))) <= set(page["cells"])
    assert page["height"] < 3000
    assert pages["many"].stat().st_size < 400_000


def test_a_fits_page_shows_the_pooled_odds_ratio(pages):
    pooled = smf.logit("ill ~ dose + band", FRAME).fit(disp=0)
    term, text = f"band[T.{LEVEL}]", pages["fit"].read_text(encoding="utf-8")
    lower, upper = np.exp(pooled.conf_int().loc[term])
    assert f">{np.exp(pooled.params[term]):#.4g}<" in text
    assert f">{lower:#.4g} to {upper:#.4g}<" in text


def test_a_ratio_close_to_one_keeps_two_digits_of_its_distance_from_one(tmp_path):
    frame = FRAME.assign(dose=1000 * FRAME.dose)
    text = report.fit_report(fk.fit("ill ~ dose", frame, site="site"), tmp_path).read_text(encoding="utf-8")
    lower, upper = np.exp(smf.logit("ill ~ dose", frame).fit(disp=0).conf_int().loc["dose"])
    shown = re.findall(r">([\d.]+) to ([\d.]+)<", text)[-1]
    assert [float(end) - 1 for end in shown] == pytest.approx([lower - 1, upper - 1], rel=0.1)


def test_a_missed_answer_is_not_shown_as_a_fit(pages):
    text = pages["separated"].read_text(encoding="utf-8")
    assert re.search('class="verdict bad">No fit.*dose', text)
    assert not re.search("Coefficients|odds ratio|AIC", text)


def test_no_page_holds_a_rows_value_or_an_address(pages):
    values = {str(value) for value in [*FRAME.dose, *FRAME.days] if len(str(value)) > 7}
    for path in pages.values():
        text = path.read_text(encoding="utf-8")
        assert not values & set(re.findall(r"\d+\.\d+", re.sub(r' (d|x|y|transform)="[^"]*"', "", text)))
        assert "://" not in re.sub('base64,[^"]*', "", text)
