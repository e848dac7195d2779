"""What `fk.fit` and `fk.load` return."""

from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from fedkeel.display import Displayed
from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.tables import prediction
from fedkeel.tables.analyses.absolute_risk import absolute_risks
from fedkeel.tables.analyses.validation import at_other_sites, design_elsewhere
from fedkeel.tables.analyses.validation_result import Validation
from fedkeel.tables.mixed.prediction import over_groups
from fedkeel.tables.results.as_data import record
from fedkeel.tables.results.contrasts import Patient, contrast, term_tests
from fedkeel.tables.results.estimates import Estimates, NoFit
from fedkeel.tables.results.folder import save
from fedkeel.tables.results.intervals import intervals
from fedkeel.tables.results.summary import summary
from fedkeel.tables.site.source import open_sites
from fedkeel.tables.study import Study
from fedkeel.tables.text import Text

__all__ = ["Fit", "NoFit"]


class Fit(Estimates, Displayed):
    """A model of the sites' tables. Unless `reached`, every estimate raises `NoFit` with the cause."""

    @property
    def rows_withheld(self) -> int:
        """The complete rows that the sites left out to protect someone, with `accept=["withheld-rows"]`."""
        return self.design.rows_withheld

    def summary(self, with_cause: bool = True) -> Text:
        """The analysis as `fedkeel fit` prints it; where there is no fit, with or without the cause."""
        return summary(self, with_cause)

    def to_dict(self) -> dict[str, Any]:
        """The analysis as `fedkeel fit --json` prints it."""
        return record(self)

    def contrast(self, first: Patient, second: Patient, alpha: float = 0.05) -> pd.Series | pd.DataFrame:
        """The predictor at the `first` values less that at the `second`, such as {"age": 75} and {"age": 55}.

        It has the entries of a row of `table()`. A multinomial model has such a row for each class.
        """
        return contrast(self, first, second, alpha)

    def wald(self, *together: str) -> pd.DataFrame:
        """A Wald test of each whole term; or one of the named terms and those that use a named column."""
        return term_tests(self, together)

    def predict(
        self,
        rows: Any,
        *,
        interval: bool = False,
        alpha: float = 0.05,
        group: str = "typical",
        **reading: Any,
    ) -> pd.Series | pd.DataFrame:
        """For a DataFrame or a file: the mean outcome, the relative hazard, or each class's probability.

        A row that lacks an input gets NaN. A level that no site had is an error. Keywords, such as
        `sheet`, replace those with which the model's own files were read. With `interval` the columns are
        `prediction`, `lower` and `upper`: a confidence interval for that mean, and for classes one for each.

        A mixed model predicts for a new `group`: a "typical" one, whose effects are zero, or the "average"
        over all. With "own" a known group gets its own effects, which the fit must have had `by_site` for.
        """
        _, predicted, *ends = self._predict(rows, group, reading, alpha if interval else None)
        return (
            pd.concat([predicted, *ends], axis=1, keys=["prediction", "lower", "upper"])
            if ends
            else predicted
        )

    def risk(self, rows: Any, **reading: Any) -> pd.DataFrame:
        """For a Cox model fitted with `risk_at`: each row's probability of the event by those times."""
        if self.baseline_hazard is None:
            raise InputError(
                "absolute risks need a Cox model that was fitted with their times: --risk-at 365"
            )
        new = self.design.new_rows(rows, **reading)
        relative = self.predict(rows, **reading).to_numpy()[new.complete]
        risks = absolute_risks(self.baseline_hazard, self.design, new, relative)
        every = risks.set_axis(np.flatnonzero(new.complete)).reindex(range(len(new.complete)))
        return every.set_axis(new.frame.index)

    def with_predictions(
        self, rows: Any, *, interval: bool = False, group: str = "typical", **reading: Any
    ) -> pd.DataFrame:
        """The rows with a column `prediction`; for classes the likeliest, and then their probabilities."""
        frame, predicted, *ends = self._predict(rows, group, reading, 0.05 if interval else None)
        if isinstance(predicted, pd.DataFrame):
            likeliest = predicted.fillna(0).idxmax(axis=1).where(predicted.notna().all(axis=1))
            added = {"prediction": likeliest} | {
                f"probability_{level}": predicted[level] for level in predicted
            }
        else:
            added = {"prediction": predicted}
        if self.baseline_hazard is not None:
            added |= {f"risk_{time:g}": risks for time, risks in self.risk(rows, **reading).items()}
        for side, end in zip(("lower", "upper"), ends, strict=False):
            added |= {f"{side}_{level}": end[level] for level in end} if end.ndim > 1 else {side: end}
        if taken := [name for name in added if name in frame]:
            raise InputError(f"the rows already have a column {taken[0]}; rename or remove it")
        return frame.assign(**added)

    def _predict(
        self, rows: Any, group: str, reading: dict[str, Any], alpha: float | None
    ) -> tuple[Any, ...]:
        """The rows and their predictions, and given `alpha` the two ends of the intervals."""
        names = self.design.parameter_names(self.design.columns)
        coefficients = self.params.reindex(names, fill_value=0.0).to_numpy()
        new = self.design.new_rows(rows, **reading)
        mixture = over_groups(self.design, self.random, self.random_effects, new, group)
        if alpha is not None and group != "typical":
            raise InputError("intervals are for a typical group; leave out --group or --interval")
        known = [prediction.mixed(self.design, coefficients, new, mixture)]
        known += [] if alpha is None else list(intervals(self, new, alpha))
        values = np.full((len(known), len(new.complete), *known[0].shape[1:]), np.nan)
        values[:, new.complete] = known
        if values.ndim > 2:
            return new.frame, *(
                pd.DataFrame(v, new.frame.index, list(self.design.outcome.levels)) for v in values
            )
        return new.frame, *(pd.Series(each, new.frame.index, name="prediction") for each in values)

    def validate(
        self, data: Any, site: str | None = None, *, by_site: bool = False, **options: Any
    ) -> Validation:
        """Score the model at other sites, given as in `fk.fit`. `by_site` asks real sites for their own.

        The model's own renaming, missing codes and recoding apply, but not its filter. `options` add to them.
        """
        study = Study.of(**options)
        return self.validate_study(open_sites(data, site, study), study, by_site)

    def validate_study(self, federation: Federation, study: Study, by_site: bool) -> Validation:
        """`validate` for sites that are open already."""
        params = self.params.reindex(self.design.parameter_names(self.design.columns), fill_value=0.0)
        design = design_elsewhere(federation, self.design, study)
        return at_other_sites(federation, design, params.to_numpy(), by_site)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model, which `fk.load` reads, and its tables as CSV."""
        save(self, folder)

    def __repr__(self) -> str:
        return f"<Fit of {self.formula}: {self.status}. {self.message}>"
