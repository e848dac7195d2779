"""What a fit found, apart from the ways to show and use it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedkeel.driver.result import Result
from fedkeel.errors import InputError
from fedkeel.exchange.ledger import Ledger
from fedkeel.tables.analyses.curves import Curves
from fedkeel.tables.analyses.nested import Comparison
from fedkeel.tables.analyses.propensity import Propensity
from fedkeel.tables.analyses.standardised import Standardised
from fedkeel.tables.analyses.validation_result import Validation
from fedkeel.tables.design import Design
from fedkeel.tables.fitting import inference
from fedkeel.tables.fitting.assumptions import CAUTION
from fedkeel.tables.fitting.recipe import site_terms
from fedkeel.tables.fitting.uncertainty import Uncertainty
from fedkeel.tables.mixed.variances import Variances


class NoFit(InputError):
    """An estimate was asked of a fit that did not reach the pooled answer."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimates:
    """Unless `reached`, every estimate raises `NoFit` with the cause."""

    design: Design
    family: str
    l2: float
    status: str
    """Either "converged", or why not: "separated", "diverged", "drifted", "budget" or "steep"."""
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
    imputations: int = 0
    imputed: dict[str, int] = field(default_factory=dict)
    """The rows that lacked each imputed column."""
    between: pd.DataFrame | None = None
    """The part of `covariance` that is due to those missing values."""
    statistics: dict[str, float] = field(default_factory=dict)
    collinear: list[str] = field(default_factory=list)
    unbounded: list[str] = field(default_factory=list)
    """The coefficients that have no finite estimate."""
    excluded_sites: list[str] = field(default_factory=list)
    secure_sums: bool = False
    """Whether the sites added their replies before anyone read them."""
    privacy: dict[str, Any] | None = None
    """Of a private fit: its `epsilon`, `delta` and `unit`, what was `public`, and if it was `simulated`."""
    refused: dict[str, str] = field(default_factory=dict)
    """Each extra that real sites refused, such as "curves", with their reason."""
    baseline_hazard: pd.DataFrame | None = None
    """Cumulative, by site, stratum and time, for a patient whose relative hazard is 1."""
    random: Variances | None = None
    random_effects: pd.DataFrame | None = None
    """Each group's own, if they were asked for with `by_site`."""
    run: Result | None = None
    """The method's run, on standardised columns. A loaded model has none, nor any of what follows."""
    by_site: pd.DataFrame | None = None
    heterogeneity: pd.DataFrame | None = None
    validation: Validation | None = None
    hazards_test: pd.DataFrame | None = None
    survival_curves: Curves | None = None
    comparison: Comparison | None = None
    tallies: pd.DataFrame | None = None
    """The rows and events in all, and where each column of 0 and 1 is 1."""
    standardised: Standardised | None = None
    propensity: Propensity | None = None

    @property
    def effect(self) -> pd.DataFrame | None:
        """Each level's standardised mean, then their `difference` and `ratio`, with errors and intervals."""
        self._require_answer()
        return self.standardised and self.standardised.table()

    @property
    def balance(self) -> pd.DataFrame | None:
        """The arms' means and their standardised differences, before and after propensity weights."""
        return self.propensity and self.propensity.balance

    @property
    def uncertainty(self) -> Uncertainty:
        assert self.covariance is not None
        between = None if self.between is None else self.between.to_numpy()
        changes = None if self.random is None else np.array(self.random.changes)
        return Uncertainty(self.covariance.to_numpy(), self.df, self.imputations, between, changes)

    @property
    def reached(self) -> bool:
        """Whether one more Newton step would move no standardised coefficient by more than 1e-6."""
        return self.status == "converged"

    @property
    def curves(self) -> pd.DataFrame | None:
        return self.survival_curves and self.survival_curves.table

    @property
    def medians(self) -> pd.DataFrame | None:
        return self.survival_curves and self.survival_curves.medians

    @property
    def log_rank(self) -> pd.DataFrame | None:
        return self.survival_curves and self.survival_curves.log_rank

    @property
    def cautions(self) -> list[str]:
        """The sentences of `description` which say that the estimates or their errors are not sound."""
        return [sentence for sentence in self.description if sentence.startswith(CAUTION)]

    @property
    def epsilon(self) -> float | None:
        """What a private fit has spent."""
        return self.privacy["epsilon"] if self.privacy else None

    @property
    def formula(self) -> str:
        return self.design.study.formula

    @property
    def sites(self) -> list[str]:
        """Those that gave rows."""
        return self.design.site_names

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
        if self.run is None:
            return None
        history = self.run.history
        before = history.get("loss_before", history["loss"] * np.nan)  # which Newton saw at no cost
        history = history.assign(loss=history["loss"].fillna(before.shift(-1)))
        return history.drop(columns="loss_before", errors="ignore")

    @property
    def ratio_name(self) -> str | None:
        return self.design.family.ratio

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
        errors = pd.Series(np.sqrt(np.maximum(np.diag(self.covariance), 0)), index)
        if self.errors == "cluster" and (terms := site_terms(self.design)):  # one cluster shows no spread
            pairs = zip(self.design.columns, self.design.terms_of_columns, strict=True)
            own = [column for column, term in pairs if term in (*terms, "Intercept")]
            errors[index.isin(self.design.coefficient_names(own))] = np.nan
        return errors

    @property
    def pvalues(self) -> pd.Series:
        return self._tests(0.05)["p_value"]

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns `lower` and `upper`."""
        return self._tests(alpha)[["lower", "upper"]]

    def _tests(self, alpha: float) -> pd.DataFrame:
        error = self.bse
        if self.between is None and self.random is None:
            return inference.wald(self.params[error.index], error, self.df, alpha)
        each, df = np.eye(len(error)), self.uncertainty.degrees(np.eye(len(error)))
        table = inference.wald(self.params, error, df, alpha).assign(df=df)
        return table if self.between is None else table.assign(missing_share=self.uncertainty.lost(each))

    @property
    def random_sd(self) -> pd.Series:
        """Of each random effect between the groups, and for a gaussian model `Residual` within them."""
        self._require_answer()
        return pd.Series(dtype=float) if self.random is None else self.random.sd

    @property
    def random_correlation(self) -> pd.DataFrame:
        self._require_answer()
        return pd.DataFrame() if self.random is None else self.random.correlation

    @property
    def icc(self) -> float:
        """The intraclass correlation of a mixed model, on the predictor's scale."""
        return self._statistic("ICC")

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
            ancillary = self.design.family.ancillary(self.design.outcome.levels)
            for name, source in (("ratio", "estimate"), ("ratio_lower", "lower"), ("ratio_upper", "upper")):
                if source in table:
                    with np.errstate(over="ignore"):
                        table[name] = np.exp(table[source].drop(ancillary))
        return table.rename_axis("term")
