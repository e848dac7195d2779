"""`fedkeel validate`."""

import sys
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fedkeel.cli.deploy_options import DeployOptions
from fedkeel.cli.dry_run import report_dry_run
from fedkeel.cli.table_options import TableOptions

FLAG = Parameter(negative="", show_default=False)


def validate(
    model: Path,
    /,
    *files: Path,
    by_site: Annotated[bool, FLAG] = False,
    out: Path | None = None,
    json: Annotated[bool, FLAG] = False,
    table: TableOptions = TableOptions(),  # noqa: B008
    deploy: DeployOptions = DeployOptions(),  # noqa: B008
) -> int:
    """Score a saved model at other sites: its discrimination and its calibration.

    The model's own --rename, --missing and --recode apply, but not its --where.

    Args:
        model: The folder that `fedkeel fit --out` wrote.
        files: One table per site, or one table with --site.
        by_site: Ask real sites for their own scores too. Files always give them.
        out: A folder for the page validation.html.
        json: Print one JSON object in place of the tables.
    """
    from fedkeel.tables.foresight import foresee_validation
    from fedkeel.tables.results.saved import load

    fit, study = load(model), table.study()
    with deploy.open(list(files), table, study) as federation:
        if deploy.dry_run:
            return report_dry_run(
                federation, study, foresee_validation(federation, fit.design, study, by_site), json
            )
        validation = fit.validate_study(federation, study, by_site)
    print(dumps(validation.to_dict(), indent=1) if json else validation)
    if out is not None:
        from fedkeel import report

        print(
            f"Open {report.validation_report(validation, fit.formula, out / 'validation.html')}",
            file=sys.stderr,
        )
    return 0
