"""A validation as part of a fit's page, or as a page of its own."""

from os import PathLike
from pathlib import Path

from fedkeel.report.pages.page import Page, worded
from fedkeel.report.plots.validation import plot_calibration, plot_validation
from fedkeel.tables.analyses.validation_result import Validation

HEADER = {"c index": "C-index", "brier": "Brier", "rmse": "RMSE", "std error": "std. error"}
HEADER |= {
    "i squared": "I²",
    "tau squared": "τ²",
    "prediction lower": "new site, lower",
    "prediction upper": "new site, upper",
}


def validation_report(validation: Validation, formula: str, path: str | PathLike[str]) -> Path:
    """Write the page of the result of `fit.validate`."""
    return validation_page(validation, formula).write(path)


def validation_page(validation: Validation, formula: str = "") -> Page:
    scored = f"The model was scored on {validation.overall['rows']:,.0f} rows"
    if validation.folds:
        page = Page("Validation", formula, f"{scored}, each by a fit without its site.")
    else:
        page = Page("Validation at other sites", formula, f"{scored}, and nothing was refitted.")
    page.notes(validation.notes)
    add_validation(page, validation)
    return page


def add_validation(page: Page, validation: Validation) -> None:
    across = validation.across_sites
    if (validation.by_site["note"] == "").any():
        caption = "A dot is a site that has a score of its own. "
        if across is not None:
            caption += (
                "A diamond is the random-effects summary, and its line the range to expect at a new site. "
            )
        page.figure(plot_validation(validation), caption + validation.pairs_compared)
    if validation.calibration is not None:
        caption = (
            "Each dot is a tenth of the rows by predicted risk, with the 95% interval of its observed share."
        )
        page.figure(plot_calibration(validation), caption)
        page.table(worded(validation.calibration), "The tenths of predicted risk", folded=True)
    if across is not None:
        table = across.drop(columns=["q", "p_value"]).rename(
            lambda name: name.replace("_", " ").replace("auc", "AUC")
        )
        caption = "Random-effects summary of the sites' scores, by DerSimonian and Laird."
        page.table(worded(table.reset_index()).rename(columns=HEADER), caption)
    brief = validation.in_brief()
    page.table(worded(brief.iloc[[-1, *range(len(brief) - 1)]]).rename(columns=HEADER), "The scores.")
