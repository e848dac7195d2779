"""What imputed values would show. Two imputations' sums differ by a sum over the rows that lack a value."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from fedkeel.privacy.leverage import EXPOSED, leverage
from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.agree.values import reads
from fedkeel.tables.design import Design
from fedkeel.tables.formula.syntax import quoted
from fedkeel.tables.guard.cells import Cells
from fedkeel.tables.site.altered import lacking_rows
from fedkeel.tables.site.evaluate import Rows

FEWEST_LACKING = 10
"""Over the most imputations that a site makes, nine others blur a row by 0.3 standard deviations."""


def patterns(design: Design, rows: Rows) -> dict[str, np.ndarray]:
    """For each imputed column, which of the rows lack it."""
    return {gap.column: lacking_rows(rows.table, gap.column)[rows.positions] for gap in design.study.imputed}


def pattern_name(column: str) -> str:
    return f"whether {column} is missing"


def leave_out_lacking(column: str) -> str:
    written = column if column.isidentifier() else quoted(column)
    return f'leave out the rows that lack it with --where "notna({written})"'


def with_gaps(cells: Cells, design: Design, rows: Rows, min_cell: int) -> Cells:
    """The rows that lack a column are a cell. With fewer than the columns, the differences would span them.

    A stand-in hides nobody, so each cell of a term with imputed values is also judged without them.
    """
    if not (lacking := patterns(design, rows)):
        return cells
    factors = {block.term: [design.factors[index] for index in block.factors] for block in design.blocks}
    copied, copies = [], []
    for place, term in enumerate(cells.terms):
        if own := [
            mask for name, mask in lacking.items() if any(reads(f, name) for f in factors.get(term, ()))
        ]:
            copied.append(place)
            copies.append(cells.members[:, [place]] * ~np.any(own, axis=0)[:, None])
    old, gaps = [*range(len(cells.terms)), *copied], np.column_stack(list(lacking.values())).astype(int)
    least = np.pad(cells.least[np.ix_(old, old)], (0, len(lacking)))
    # Beside one person's level, the differences show only that person's noise. Beside a measure, its value.
    least[len(old) :, : len(cells.terms)] = 2 * ~cells.counted
    least = np.maximum(least, least.T)
    fewest = max(FEWEST_LACKING, len(design.columns) + 1 + min_cell)
    new = np.arange(len(old), len(least))
    least[new, new] = fewest
    few = "fewer than {} rows lack {}, too few for their imputed values to hide each other"
    return Cells(
        sparse.hstack([cells.members, *copies, sparse.csr_array(gaps)], "csr"),
        [*(cells.terms[place] for place in old), *map(pattern_name, lacking)],
        least,
        cells.counted,
        {
            int(place): f"{few.format(fewest, name)}; {leave_out_lacking(name)}"
            for place, name in zip(new, lacking, strict=True)
        },
    )


def check_draws(pool: Pool, sets: Mapping[str, np.ndarray]) -> Pooling[None]:
    """A drawn level has no noise to hide in: where one row alone has it, its sums are that row."""
    if not sets:
        return
    found = yield from leverage(pool, np.ones((len(next(iter(sets.values()))), 1)), (), sets)
    exposed = yield from pool.total(
        {name: int((each > EXPOSED).sum()) for name, each in found.blocks.items()}
    )
    if names := sorted(name for name, count in exposed.items() if count):
        raise Refusal(
            f"so few incomplete rows are likely to have some value of {names[0]} that its imputations would "
            "set "
            'a patient apart; ask for fewer imputations, make that term coarser, or use --where "notna(…)"'
        )
