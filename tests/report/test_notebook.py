"""Results as a notebook shows them, and the tour, whose cells run here without a kernel."""

import ast
import base64
import json
import re
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import fedkeel as fk
from fedkeel.report.notebook import page_of

TOUR = Path(__file__).parents[2] / "examples" / "tour.ipynb"
NAME = "</div><script>a()</script>$x$"


def shown(html):
    """The words of an element, and those of its pictures, which must be well-formed."""
    page = BeautifulSoup(html, "html.parser")
    assert len(page.find_all(recursive=False)) == 1
    assert not page.find_all(["script", "html", "body"])
    drawings = [base64.b64decode(image["src"].partition(",")[2]) for image in page.find_all("img")]
    return page.get_text(" "), [" ".join(ElementTree.fromstring(each).itertext()) for each in drawings]


def test_the_tour_runs_and_its_saved_pages_are_those_of_today(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, pages = {}, 0
    for cell in json.loads(TOUR.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] != "code":
            continue
        code = ast.parse("".join(cell["source"]))
        last = code.body.pop() if cell["outputs"] else None
        exec(compile(code, TOUR.name, "exec"), names)
        if last is not None:
            now = eval(ast.unparse(last), names)._repr_html_()
            saved = "".join(cell["outputs"][0]["data"]["text/html"])
            for part in r"<h[12]>.*?</h[12]>", r'<p class="verdict \w+">\w+', "<img ":
                assert re.findall(part, now) == re.findall(part, saved)
            pages += "<img " in now
    assert pages == 6


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"site": random.choice([NAME, "york"], 200), "arm": random.choice([NAME, "b"], 200)})
    return table.assign(days=random.integers(1, 50, 200), died=random.integers(0, 2, 200))


def test_names_stay_text_in_a_fit_its_validation_and_its_curves(rows):
    fit = fk.fit("died ~ arm + days", rows, site="site")
    curves = fk.survival_curves("Surv(days, died)", rows, [20], by="arm", site="site")
    for result in fit, fit.validate(rows, site="site"), curves:
        words, pictures = shown(result._repr_html_())
        assert NAME in words
        assert "script" in pictures[0]


def test_a_baseline_table_shows_its_cells_and_the_key_to_those_hidden(rows):
    baseline = fk.describe(rows.assign(rare=rows.index < 2), by="arm", site="site")
    words, _ = shown(page_of(baseline).fragment())
    assert [cell for cell in [NAME, *baseline.table.to_numpy().flat, "<5: from"] if cell not in words] == []


def test_a_missed_answer_shows_its_cause_and_no_estimate(rows):
    words, _ = shown(fk.fit("died ~ days", rows.assign(died=rows.days > 20), site="site")._repr_html_())
    assert "No fit." in words
    assert "Coefficients" not in words


def test_an_exact_run_is_shown_and_a_verdict_at_the_minimiser_has_no_empty_plot():
    problem = fk.quadratic([[[1]], [[9]]], [[10], [-10]])
    method = fk.Scaffold(step=Fraction(1, 9), local_steps=9, controls="lagged")
    assert "Convergence" in shown(fk.run(problem, method, 2, start=[1])._repr_html_())[0]
    assert "From the start" not in fk.stability(problem, method)._repr_html_()
