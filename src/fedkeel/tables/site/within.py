"""What each site of a table holds of one variable."""

import numpy as np
import pandas as pd

from fedkeel.tables.families import FAMILIES
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.columns import Levels
from fedkeel.tables.site.evaluate import Rows


def levels_by_site(rows: Rows, levels: Levels) -> list[np.ndarray]:
    """The codes of the levels that each site has."""
    cells = np.sort(pd.unique(rows.table.site_codes[rows.positions] * len(levels.labels) + levels.codes))
    sites, codes = np.divmod(cells, len(levels.labels))
    return np.split(codes, np.searchsorted(sites, np.arange(1, len(rows.table.sites))))


def uniform_sites(rows: Rows, code: str) -> tuple[str, ...]:
    """The sites with one outcome value, at which their own intercept would be infinite."""
    family = FAMILIES.get(rows.table.study.family or "")
    if not len(rows) or syntax.scaled_in(code) or (family and family.least_squares):
        return ()
    levels = rows.value(code).as_levels()
    held = zip(rows.table.sites, levels_by_site(rows, levels), strict=True)
    single = {site: levels.numbers[codes[0]] for site, codes in held if len(codes) == 1}
    return tuple(site for site, number in single.items() if not family or family.unbounded_at(number))
