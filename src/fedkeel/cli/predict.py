"""`fedkeel predict`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from fedkeel.errors import InputError


def predict(
    model: Path,
    file: Path,
    *,
    out: Path | None = None,
    interval: Annotated[bool, Parameter(negative="", show_default=False)] = False,
    group: Literal["typical", "average", "own"] = "typical",
    columns: str | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    header_line: int | None = None,
) -> None:
    """Write the rows of a file as CSV, with a column `prediction` from a saved model.

    The prediction is a probability, a mean, a relative hazard, or the likeliest class. It is empty for
    a row that lacks an input. A Cox model fitted with --risk-at adds the absolute risk by each time.
    The file is read as the model's own files were, unless a flag says otherwise.

    Args:
        model: The folder that `fedkeel fit --out` wrote.
        file: A table with the model's input columns.
        out: The file to write; standard output by default.
        interval: Add `lower` and `upper`, a 95% confidence interval for each prediction.
        group: For a mixed model: a new group with effects of zero, the average over new groups, or each
            known group's own effects.
        columns: Names for the columns of a file that has no header, with commas between them.
        sheet: The sheet of a workbook, by name or by number from 1.
        separator: The character between cells, or the word tab.
        decimal: The decimal mark: a point or a comma.
        encoding: The encoding of text that is not UTF-8, UTF-16 or Windows-1252.
        header_line: The line that holds the columns' names.
    """
    from fedkeel.tables.export import write_csv
    from fedkeel.tables.results.saved import load

    if out is not None and out.exists() and out.samefile(file):
        raise InputError(f"--out {out} would overwrite the rows to predict; give another file")
    table = load(model).with_predictions(
        file,
        interval=interval,
        group=group,
        columns=columns,
        sheet=sheet,
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        header_line=header_line,
    )
    write_csv(table, out or sys.stdout.buffer)
    if lacking := int(table["prediction"].isna().sum()):
        print(f"{lacking:,} of {len(table):,} rows lack an input and have no prediction.", file=sys.stderr)
