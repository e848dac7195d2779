"""`fedkeel describe`."""

import shutil
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fedkeel.cli.deploy_options import DeployOptions
from fedkeel.cli.dry_run import report_dry_run
from fedkeel.cli.privacy_options import PrivacyOptions
from fedkeel.cli.table_options import TableOptions
from fedkeel.errors import InputError


def describe(
    files: Annotated[tuple[Path, ...], Parameter(negative="", show_default=False)] = (),
    /,
    *,
    by: str | None = None,
    variables: str | None = None,
    suppress_below: int = 5,
    out: Path | None = None,
    json: Annotated[bool, Parameter(negative="")] = False,
    table: TableOptions = TableOptions(),  # noqa: B008
    private: PrivacyOptions = PrivacyOptions(),  # noqa: B008
    deploy: DeployOptions = DeployOptions(),  # noqa: B008
) -> int:
    """Print a baseline table, with missing counts and with small cells suppressed.

    Args:
        files: One table per site, or tables with a --site column.
        by: The column whose values make the groups. By default the groups are the sites.
        variables: The columns to describe, with commas between them. By default, all.
        suppress_below: Hide counts smaller than this, and means of so few rows.
        out: Also write the table to this CSV file.
        json: Print one JSON object with the table's numbers.
    """
    from fedkeel.tables.describe import describe_study
    from fedkeel.tables.describe.private import foresee_tally, private_baseline
    from fedkeel.tables.private.spending import spending_for

    study = table.study()
    if out is not None and out.exists() and any(file.exists() and out.samefile(file) for file in files):
        raise InputError(f"--out {out} is one of the sites' tables; choose another file")
    with deploy.open(files, table, study) as federation:
        if spending := spending_for(federation, study, private.privacy(), private.bounds, {}):
            task = foresee_tally(federation, study, by, variables, spending, private.bounds)
            if deploy.dry_run:
                return report_dry_run(federation, study, {}, json)
            baseline = private_baseline(federation, task, spending)
        elif deploy.dry_run:
            from fedkeel.tables.foresight import foresee_describe

            foreseen = foresee_describe(federation, study, by, variables, suppress_below)
            return report_dry_run(federation, study, foreseen, json)
        else:
            baseline = describe_study(federation, study, by, variables, suppress_below)
    if out is not None:
        baseline.to_csv(out)
    print(dumps(baseline.to_dict()) if json else baseline.text(shutil.get_terminal_size((120, 0)).columns))
    return 0
