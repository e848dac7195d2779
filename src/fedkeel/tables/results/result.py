"""What `fk.fit` and `fk.load` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedkeel.errors import InputError
from fedkeel.tables.design import Design
from fedkeel.tables.fitting import inference
from fedkeel.tables.fitting.model import parameter_names
from fedkeel.tables.results import prediction
from fedkeel.tables.results.as_data import record
from fedkeel.tables.results.summary import Text, summary

if TYPE_CHECKING:
    from fedkeel.driver.result import Result
    from fedkeel.exchange.ledger import Ledger
    from fedkeel.tables.analyses.nested import LikelihoodRatio
    from fedkeel.tables.analyses.validation import Validation

RATIOS = {
    "binomial": "odds ratio",
    "poisson": "rate ratio",
    "multinomial": "relative risk ratio",
    "cox": "hazard ratio",
}


class NoFit(InputError):
    """An estimate was asked of a fit that did not reach the pooled answer."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fit:
    """A model of the sites' tables. Unless `reached`, every estimate raises `NoFit` with the cause."""

    design: Design
    family: str
    l2: float
    status: str
    """Either "converged", or why not: "separated", "diverged", "drifted" or "budget"."""
    message: str
    description: list[str]
    """What a reader of the coefficients must know, a sentence each."""
    method: str
    engine: str
    ledger: Ledger
    """All exchanges and bytes, the design's included. Evaluations are those of the methods' runs."""
    last_params: pd.Series
    """Where the method stopped, which is the fit only if `reached`."""
    errors: str = "classical"
    covariance: pd.DataFrame | None = None
    df: int | None = None
    """The degrees of freedom of t, or None where the normal distribution serves."""
    statistics: dict[str, float] = field(default_factory=dict)
    collinear: list[str] = field(default_factory=list)
    unbounded: list[str] = field(default_factory=list)
    """The coefficients that have no finite estimate."""
    excluded_sites: list[str] = field(default_factory=list)
    run: Result | None = None
    """The method's run, on standardised columns. A loaded model has none, nor any of what follows."""
    by_site: pd.DataFrame | None = None
    heterogeneity: pd.DataFrame | None = None
    validation: Validation | None = None
    hazards_test: pd.DataFrame | None = None
    curves: pd.DataFrame | None = None
    comparison: LikelihoodRatio | None = None

    @property
    def reached(self) -> bool:
        """Whether one more Newton step would move no standardised coefficient by more than 1e-6."""
        return self.status == "converged"

    @property
    def formula(self) -> str:
        return self.design.study.formula

    @property
    def sites(self) -> list[str]:
        """Those that gave rows."""
        return [flow.site for flow in self.design.sites if flow.used]

    @property
    def rows(self) -> int:
        return self.design.rows

    @property
    def rows_dropped(self) -> int:
        return self.design.rows_dropped

    @property
    def exchanges(self) -> int:
        return self.ledger.exchanges

    @property
    def history(self) -> pd.DataFrame | None:
        return self.run.history if self.run else None

    @property
    def ratio_name(self) -> str | None:
        return RATIOS.get(self.family)

    def _require_answer(self) -> None:
        if not self.reached:
            raise NoFit(f"there is no fit. {self.message}")

    @property
    def params(self) -> pd.Series:
        self._require_answer()
        return self.last_params.copy()

    @property
    def bse(self) -> pd.Series:
        """Standard errors; empty for a penalised fit, and where the Hessian was too large to send."""
        index = self.params.index
        if self.covariance is None:
            return pd.Series([], index[:0], dtype=float)
        return pd.Series(np.sqrt(np.maximum(np.diag(self.covariance), 0)), index)

    @property
    def pvalues(self) -> pd.Series:
        return self._tests(0.05)["p_value"]

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns `lower` and `upper`."""
        return self._tests(alpha)[["lower", "upper"]]

    def _tests(self, alpha: float) -> pd.DataFrame:
        error = self.bse
        return inference.wald(self.params[error.index], error, self.df, alpha)

    def _statistic(self, name: str) -> float:
        self._require_answer()
        return self.statistics.get(name, np.nan)

    @property
    def llf(self) -> float:
        """The log-likelihood, without any penalty; for Cox, the partial one."""
        return self._statistic("log-likelihood")

    @property
    def deviance(self) -> float:
        return self._statistic("deviance")

    @property
    def aic(self) -> float:
        return self._statistic("AIC")

    def table(self, alpha: float = 0.05) -> pd.DataFrame:
        """Estimates, tests and intervals by term, and their exponentials where those are ratios."""
        table = self.params.to_frame("estimate") if self.covariance is None else self._tests(alpha)
        if self.ratio_name:
            for name, source in (("ratio", "estimate"), ("ratio_lower", "lower"), ("ratio_upper", "upper")):
                if source in table:
                    with np.errstate(over="ignore"):
                        table[name] = np.exp(table[source])
        return table.rename_axis("term")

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
        if taken := [name for name in added if name in frame]:
            raise InputError(f"the rows already have a column {taken[0]}; rename or remove it")
        return frame.assign(**added)

    def _predict(self, rows: Any, reading: dict[str, Any]) -> tuple[pd.DataFrame, Any]:
        names = parameter_names(self.design, self.family, list(self.design.columns))
        coefficients = self.params.reindex(names, fill_value=0.0).to_numpy()
        new = self.design.new_rows(rows, **reading)
        known = prediction.predict(self.design, self.family, coefficients, new)
        values = np.full((len(new.complete), *known.shape[1:]), np.nan)
        values[new.complete] = known
        if self.family == "multinomial":
            return new.frame, pd.DataFrame(values, new.frame.index, list(self.design.outcome.levels))
        return new.frame, pd.Series(values, new.frame.index, name="prediction")

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model, which `fk.load` reads, and its tables as CSV."""
        from fedkeel.tables.results.saved import save

        save(self, folder)

    def __repr__(self) -> str:
        return f"<Fit of {self.formula}: {self.status}. {self.message}>"
