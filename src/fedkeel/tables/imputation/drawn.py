"""The sets of rows by which one imputation's sums differ from another's, for the guard to judge."""

from collections.abc import Sequence

import numpy as np

from fedkeel.tables.agree.values import reads
from fedkeel.tables.design import Design
from fedkeel.tables.imputation.chain import Chain
from fedkeel.tables.site.altered import Altered
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.matrix import entries


def drawn_sets(chain: Chain, designs: Sequence[Design]) -> dict[str, np.ndarray]:
    """By name, the rows that lack any value × some sets of them.

    For a category these are the rows given each level. For a computed column, such as I(x > 9) or an
    interaction, they are the rows in which it differs from the first imputation's.
    """
    incomplete = np.flatnonzero(~np.all([variable.known for variable in chain.variables], axis=0))
    sets = {}
    for variable in chain.variables:
        if variable.gap.levels:
            lacking, levels = (
                ~variable.known[incomplete],
                np.hstack(list(map(variable.columns, variable.drawn))),
            )
            sets[variable.gap.column] = np.zeros((len(incomplete), 1 + levels.shape[1]), bool)
            sets[variable.gap.column][lacking] = np.column_stack([np.ones(len(levels), bool), levels])
    for design in designs:
        if places := _computed(design):
            first, *others = (
                _columns(chain, design, incomplete, m)[:, places] for m in range(chain.imputations)
            )
            changes = np.stack([first != other for other in others or [first]], axis=-1)
            sets |= {design.columns[place]: changes[:, index] for index, place in enumerate(places)}
    return sets


def _computed(design: Design) -> list[int]:
    terms = set()
    for block in design.blocks:
        factors = [design.factors[index] for index in block.factors]
        plain = len(factors) == 1 and factors[0].column and not factors[0].basis
        if not plain and any(reads(factor, gap.column) for factor in factors for gap in design.study.imputed):
            terms.add(block.term)
    return [place for place, term in enumerate(design.terms_of_columns) if term in terms]


def _columns(chain: Chain, design: Design, chosen: np.ndarray, imputation: int) -> np.ndarray:
    rows = Rows(Altered(chain.table, chain.completed(imputation)), chain.rows.positions[chosen])
    matrix = np.zeros((len(rows), len(design.columns)))
    for _, at, columns, values in entries(design, rows) if len(rows) else ():
        matrix[at, columns] = values
    return matrix
