"""What `fk.fit` and `fk.load` return."""

from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.analyses.absolute_risk import absolute_risks
from fedkeel.tables.results import prediction
from fedkeel.tables.results.as_data import record
from fedkeel.tables.results.estimates import Estimates, NoFit
from fedkeel.tables.results.folder import save
from fedkeel.tables.results.summary import Text, summary

__all__ = ["Fit", "NoFit"]


class Fit(Estimates):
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

    def predict(self, rows: Any, **reading: Any) -> pd.Series | pd.DataFrame:
        """For a DataFrame or a file: the mean outcome, the relative hazard, or each class's probability.

        A row that lacks an input gets NaN. A level that no site had is an error. Keywords, such as
        `sheet`, replace those with which the model's own files were read.
        """
        return self._predict(rows, reading)[1]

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

    def with_predictions(self, rows: Any, **reading: Any) -> pd.DataFrame:
        """The rows with a column `prediction`; for classes the likeliest, and then their probabilities."""
        frame, predicted = self._predict(rows, reading)
        if isinstance(predicted, pd.DataFrame):
            likeliest = predicted.fillna(0).idxmax(axis=1).where(predicted.notna().all(axis=1))
            added = {"prediction": likeliest} | {
                f"probability_{level}": predicted[level] for level in predicted
            }
        else:
            added = {"prediction": predicted}
        if self.baseline_hazard is not None:
            added |= {f"risk_{time:g}": risks for time, risks in self.risk(rows, **reading).items()}
        if taken := [name for name in added if name in frame]:
            raise InputError(f"the rows already have a column {taken[0]}; rename or remove it")
        return frame.assign(**added)

    def _predict(self, rows: Any, reading: dict[str, Any]) -> tuple[pd.DataFrame, Any]:
        names = self.design.parameter_names(self.design.columns)
        coefficients = self.params.reindex(names, fill_value=0.0).to_numpy()
        new = self.design.new_rows(rows, **reading)
        known = prediction.predict(self.design, coefficients, new)
        values = np.full((len(new.complete), *known.shape[1:]), np.nan)
        values[new.complete] = known
        if values.ndim > 1:
            return new.frame, pd.DataFrame(values, new.frame.index, list(self.design.outcome.levels))
        return new.frame, pd.Series(values, new.frame.index, name="prediction")

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model, which `fk.load` reads, and its tables as CSV."""
        save(self, folder)

    def __repr__(self) -> str:
        return f"<Fit of {self.formula}: {self.status}. {self.message}>"
