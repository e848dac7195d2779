"""`fedkeel contrast`."""

import re
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fedkeel.errors import InputError


def contrast(
    model: Path,
    first: str,
    second: str,
    /,
    *,
    json: Annotated[bool, Parameter(negative="", show_default=False)] = False,
) -> None:
    """Compare two kinds of patient under a saved model. No site is asked.

    Args:
        model: The folder that `fedkeel fit --out` wrote.
        first: Values such as age=75, or age=75,sex=F.
        second: The same columns' values to compare with, such as age=55.
        json: Print a JSON list in place of the table.
    """
    import pandas as pd

    from fedkeel.tables.export import plain
    from fedkeel.tables.results.saved import load
    from fedkeel.tables.text import frame_text

    fit = load(model)
    found = fit.contrast(_values(first), _values(second))
    table = pd.DataFrame([found], [f"{first} against {second}"]) if found.ndim == 1 else found
    table = table.rename_axis("contrast").reset_index()
    shown = table.rename(columns={"ratio": fit.ratio_name})
    print(dumps(plain(table.to_dict("records")), indent=1) if json else frame_text(shown, index=False))


def _values(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in re.split(r",(?=[^,=]*=)", text)]
    if not all(column.strip() and value.strip() for column, _, value in pairs):
        raise InputError(f'"{text}" is not of the form COLUMN=VALUE, or COLUMN=VALUE,COLUMN=VALUE')
    return {column.strip(): value.strip() for column, _, value in pairs}
