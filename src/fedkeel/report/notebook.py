"""The page that a notebook shows for each kind of result."""

from functools import singledispatch

from fedkeel.analysis.compare.standings import Standings
from fedkeel.analysis.stability_map import StabilityMap
from fedkeel.analysis.verdict import Verdict
from fedkeel.driver.result import Result
from fedkeel.report.pages.comparison import comparison_page
from fedkeel.report.pages.fit import add_curves, fit_page
from fedkeel.report.pages.page import Page
from fedkeel.report.pages.run import run_page
from fedkeel.report.pages.stability import add_map, stability_page
from fedkeel.report.pages.validation import validation_page
from fedkeel.tables.analyses.curves import Curves
from fedkeel.tables.analyses.validation_result import Validation
from fedkeel.tables.describe.baseline import Baseline
from fedkeel.tables.results.result import Fit


@singledispatch
def page_of(result: object) -> Page:
    raise TypeError(f"{type(result).__name__} has no page")


page_of.register(Result, run_page)
page_of.register(Verdict, stability_page)
page_of.register(Standings, comparison_page)
page_of.register(Validation, validation_page)


@page_of.register
def _fit(fit: Fit) -> Page:
    return fit_page(fit, convergence=not fit.reached)


@page_of.register
def _map(chart: StabilityMap) -> Page:
    page = Page("Stability map", chart.method)
    add_map(page, chart)
    return page


@page_of.register
def _curves(curves: Curves) -> Page:
    page = Page(curves.title)
    add_curves(page, curves)
    page.notes(curves.notes)
    return page


@page_of.register
def _baseline(baseline: Baseline) -> Page:
    table, page = baseline.table, Page("Baseline table")
    variables, levels = (table.index.get_level_values(place) for place in (0, 1))
    table.insert(0, "level", levels, allow_duplicates=True)
    table.insert(0, "variable", variables.where(~variables.duplicated(), ""), allow_duplicates=True)
    page.table(table)
    page.notes(baseline.footnotes)
    return page
