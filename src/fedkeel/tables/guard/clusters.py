"""Whether errors that square each cluster's own sums would show a cluster of a few people."""

import numpy as np

from fedkeel.privacy.limits import Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.design import Design
from fedkeel.tables.files.cells import name_key
from fedkeel.tables.formula import syntax
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.study import EVERY_COLUMN


def check_hospitals(pool: Pool, design: Design, rows: Rows) -> Pooling[None]:
    if (yield from _can_be_taken_apart(pool, design, np.array(rows.table.per_site(rows.positions)))):
        raise Refusal(
            f"with so few clusters, errors by site would show a hospital of under {pool.limits.min_cell} "
            "people; use --errors robust"
        )


def check_cluster_column(pool: Pool, design: Design, rows: Rows) -> Pooling[None]:
    """Two ways to cluster that differ in a few rows would give those rows' scores by subtraction."""
    if design.cluster_code is None or pool.limits.min_cell <= 1:
        return
    (name,) = syntax.columns_in(design.cluster_code)
    recoded = (rule.column for rule in design.study.rules if rule.new is not None)
    if {name_key(name), name_key(EVERY_COLUMN)} & set(map(name_key, recoded)):
        raise Refusal(f"cluster({name}) takes its column as it is in the file; leave out its --recode")
    sizes = np.bincount(design.clusters(rows))
    shared = yield from pool.total(int((sizes > 1).sum()))
    if 0 < shared < pool.limits.min_cell or (yield from _can_be_taken_apart(pool, design, sizes)):
        raise Refusal(
            f"cluster({name}) joins rows into so few clusters that one would show; use --errors robust"
        )


def _can_be_taken_apart(pool: Pool, design: Design, sizes: np.ndarray) -> Pooling[bool]:
    """A sum of fewer outer products than it has rows can."""
    sizes = sizes[sizes > 0]
    clusters, tiny = yield from pool.total((len(sizes), int((sizes < pool.limits.min_cell).sum())))
    return bool(tiny and clusters <= len(design.parameter_names(design.columns)) + 1)
