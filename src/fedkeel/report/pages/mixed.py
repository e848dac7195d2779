"""The part of a fit's page that is about its random effects."""

from fedkeel.report.pages.page import Page, cell, worded
from fedkeel.tables.results.result import Fit


def add_random_effects(page: Page, fit: Fit) -> None:
    if fit.random is None:
        return
    page.heading(
        "Random effects", f"How far the {fit.random.groups:,} groups of {fit.random.grouping} differ."
    )
    table = fit.random.table().rename(columns={"sd": "standard deviation"}).reset_index()
    scale = "" if fit.design.family.least_squares else ", on the scale of the coefficients"
    page.table(
        table,
        f"The intraclass correlation is {cell(fit.icc, 3)}: that share of the variance which the terms leave "
        f"lies between the groups{scale}.",
    )
    page.notes(fit.random.notes)
    if fit.random_effects is not None and len(fit.random_effects):
        page.table(worded(fit.random_effects), "Each group's own effects, shrunk towards zero", True)
