"""`fedkeel join`: a site's command."""

import shutil
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fedkeel.cli.table_options import FILES
from fedkeel.deploy.credentials import Invitation
from fedkeel.deploy.processes import stay_joined
from fedkeel.deploy.site.settings import RELEASED, SiteSettings, stated_budget
from fedkeel.errors import InputError
from fedkeel.privacy.limits import MIN_CELL, MIN_ROWS_PER_PARAMETER, Limits

Listed = Annotated[tuple[str, ...], Parameter(negative="", show_default=False)]


def join(
    invitation: Path,
    data: Path,
    /,
    *,
    allow: Listed = (),
    site: str | None = None,
    min_cell: int = MIN_CELL,
    min_rows_per_parameter: float = MIN_ROWS_PER_PARAMETER,
    own_figures: Annotated[bool, Parameter(negative="")] = False,
    secure_sums: bool | None = None,
    roster: str | None = None,
    forget: Annotated[bool, Parameter(negative="")] = False,
    budget: float | None = None,
    budget_delta: float | None = None,
    train: str | None = None,
    load: Listed = (),
    folder: Path | None = None,
    columns: Annotated[str | None, FILES] = None,
    sheet: Annotated[str | None, FILES] = None,
    separator: Annotated[str | None, FILES] = None,
    decimal: Annotated[str | None, FILES] = None,
    encoding: Annotated[str | None, FILES] = None,
    header_line: Annotated[int | None, FILES] = None,
) -> int:
    """Answer a federation's requests from this site's data, until Ctrl-C. It only connects outwards.

    Args:
        invitation: The file that the coordinator sent.
        data: This site's table; with --train, whatever that function reads.
        allow: The columns that may be used, with commas between them. All others are hidden.
        site: The column that names each row's hospital, if the table holds several.
        min_cell: Refuse a cell or a batch of fewer people than this. At 1, single people may be shown.
        min_rows_per_parameter: Refuse a model with fewer rows than this for each parameter.
        own_figures: Let this site's estimates, scores and counts be shown, when asked for by name.
        secure_sums: Answer only within sums over three or more sites; the default if so many are invited.
        roster: The fingerprint of the sites to add with. By default the first that is offered.
        forget: Clear the record of released sums. Earlier results could then be set against later ones.
        budget: Answer differentially private requests only, up to this total of epsilon. It is remembered.
        budget_delta: The total of their deltas; 0.0001 by default.
        train: MODULE:FUNCTION, the model that this site will train.
        load: A module of your own that defines further methods.
        folder: For the site's log and memory; by default beside the invitation, named NAME.site.
        columns: Names for the columns, if the file has no header.
        sheet: The sheet of a workbook, by name or by number from 1.
        separator: The character between cells, or the word tab.
        decimal: The decimal mark: a point or a comma.
        encoding: The encoding of text that is not UTF-8, UTF-16 or Windows-1252.
        header_line: The line that holds the columns' names.
    """
    import fedkeel.deploy.flower  # noqa: F401  (says so if Flower is not installed)
    from fedkeel.deploy.site.claim import claimed

    Invitation.read(invitation)
    allowed = [name.strip() for listed in allow for name in listed.split(",") if name.strip()]
    if train is None and not allowed:
        raise InputError("list the columns that may be used, as in --allow age,sex,outcome; no other is read")
    if train is not None and (allowed or site):
        raise InputError("with --train, your function chooses what is read; leave out --allow and --site")
    reading = {
        "columns": columns,
        "sheet": sheet,
        "separator": separator,
        "decimal": decimal,
        "encoding": encoding,
        "header_line": header_line,
    }
    settings = SiteSettings(
        invitation=str(invitation),
        data=str(data),
        folder=str(folder or invitation.with_suffix(".site")),
        limits=Limits(min_cell, min_rows_per_parameter, own_figures).checked(),
        secure=secure_sums,
        roster=roster,
        budget=stated_budget(budget, budget_delta),
        allowed=allowed or None,
        site_column=site,
        reading={name: value for name, value in reading.items() if value is not None},
        train=train,
        load=list(load),
    )
    with claimed(Path(settings.folder)):
        if forget and (released := Path(settings.folder, RELEASED)).exists():
            shutil.rmtree(released)
    return stay_joined(settings)
