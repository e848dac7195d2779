"""`fedkeel fit`."""

import dataclasses
import sys
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from fedkeel.cli.deploy_options import DeployOptions
from fedkeel.cli.dry_run import report_dry_run
from fedkeel.cli.method_options import MethodOptions, RunOptions, flag
from fedkeel.cli.privacy_options import PrivacyOptions
from fedkeel.cli.table_options import TableOptions
from fedkeel.errors import InputError

if TYPE_CHECKING:
    from fedkeel.tables.estimating import Analysis

NOT_REACHED = 3


@Parameter(name="*", group="Analysis", negative="", show_default=False)
@dataclass(frozen=True, kw_only=True)
class AnalysisOptions:
    l2: Annotated[float, Parameter(name="--l2")] = 0.0
    """A ridge penalty on the mean loss over standardised columns. It spares intercepts."""
    errors: Literal["classical", "robust", "cluster"] | None = None
    """For all tests and curves; cluster is by site. Fractional weights make Cox's robust by default."""
    firth: bool = False
    """Firth's correction, which keeps a binomial or Poisson fit finite under separation."""
    quadrature: int | None = None
    """The points over a single random effect, by default 15. One is Laplace's approximation."""
    shared_baseline: bool = False
    """One Cox baseline hazard for all sites. It reveals their event times."""
    effect: str | None = None
    """Add standardised means or risks, their difference and ratio: for a COLUMN, or for COLUMN=A,B."""
    propensity: str | None = None
    """Weigh the rows by a model of treatment, such as "arm ~ age + sex", and show the balance."""
    estimand: Literal["ate", "att", "overlap"] | None = None
    """Whose effect those weights give: that of all patients (the default), the treated, or the overlap."""
    impute: int | None = None
    """Impute the terms' missing values this many times, such as 20, and pool the fits."""
    against: str | None = None
    """A nested formula to test against, on the rows that are complete for both."""
    by_site: bool = False
    """Add each site's own estimates and their heterogeneity. On files, --out adds them too."""
    validate: bool = False
    """Predict each site from a fit without it, and score the predictions."""
    test_hazards: bool = False
    """Test a Cox model's proportional hazards."""
    time_scale: Literal["km", "identity"] = "km"
    """That of --test-hazards: one minus survival, which is the default, or time itself."""
    curves: str | None = None
    """The times at which to add Kaplan–Meier curves, such as 90,180,365."""
    curves_by: tuple[str, ...] = ()
    """A column whose levels each get a curve. Medians and log-rank tests come with them."""
    competing: str | None = None
    """A condition, such as "status == 2", for rows that met a competing event. Curves then give incidence."""
    risk_at: str | None = None
    """The times at which a saved Cox model is to predict absolute risks, such as 365,730."""

    def analysis(self) -> "Analysis":
        from fedkeel.tables.estimating import Analysis

        curves, risk_at = _times("curves", self.curves), _times("risk_at", self.risk_at)
        return dataclasses.replace(Analysis(**vars(self)), curves=curves, risk_at=risk_at)


def _times(name: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(time) for time in text.split(",")]
    except ValueError:
        raise InputError(f'{flag(name)} takes times such as 90,180,365, not "{text}"') from None


def fit(
    *files: Path,
    formula: str,
    family: str | None = None,
    out: Path | None = None,
    json: Annotated[bool, Parameter(negative="", show_default=False)] = False,
    options: AnalysisOptions = AnalysisOptions(),
    table: TableOptions = TableOptions(),  # noqa: B008
    private: PrivacyOptions = PrivacyOptions(),  # noqa: B008
    method: MethodOptions = MethodOptions(),  # noqa: B008
    run: RunOptions = RunOptions(),  # noqa: B008
    deploy: DeployOptions = DeployOptions(),  # noqa: B008
) -> int:
    """Fit the model that the pooled rows would give, without pooling them.

    Exits with 0 at the pooled answer, 2 for bad input, and 3 where that answer was not reached.

    Args:
        files: One table per site, or one table with --site.
        formula: Such as "disease ~ age + C(cp)" or "Surv(time, event) ~ age + strata(sex)".
        family: Such as poisson, negative_binomial or ordinal.
            By default binomial for two values, multinomial for more texts, cox for
            Surv(…), and gaussian for other numbers.
        out: A folder for the saved model, its tables as CSV, and report.html.
        json: Print one JSON object in place of the tables.
    """
    from fedkeel.tables.fit import fit_study
    from fedkeel.tables.foresight import foresee_fit
    from fedkeel.tables.results.folder import check_folder

    chosen, analysis = method.build(), options.analysis()
    analysis = dataclasses.replace(analysis, privacy=private.privacy(), bounds=private.bounds or None)
    study = table.study(formula, family=family, common_with=analysis.against)
    if out is not None:
        check_folder(out)
        analysis = dataclasses.replace(analysis, by_site=analysis.by_site or None)
    with deploy.open(list(files), table, study, checkpoint=run.checkpoint) as federation:
        if deploy.dry_run:
            foreseen = foresee_fit(federation, study, analysis, chosen, run.keywords())
            return report_dry_run(federation, study, foreseen, json)
        result = fit_study(federation, study, analysis, chosen, **run.keywords())

    print(dumps(result.to_dict(), indent=1) if json else result.summary(with_cause=False))
    if out is not None:
        from fedkeel import report

        result.save(out)
        print(f"Saved in {out}; open {report.fit_report(result, out / 'report.html')}", file=sys.stderr)
    if result.reached:
        return 0
    print(f"fedkeel: no fit. {result.message}", file=sys.stderr)
    return NOT_REACHED
