"""The pooled moments of `scale()` and `poly()`, which the guard needs before the analyst has asked."""

from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.tables.formula.moments import Moments
from fedkeel.tables.site.evaluate import Rows


def pooled_moments(
    pool: Pool, rows: Rows, orders: Mapping[str, int]
) -> Pooling[tuple[tuple[str, Moments], ...]]:
    """Those that the design is about to ask for, without which it has no columns."""
    values = {code: rows.numbers(code) if len(rows) else np.zeros(0) for code in orders}
    count, sums = yield from pool.total((len(rows), {code: each.sum() for code, each in values.items()}))
    means = {code: float(sums[code]) / max(count, 1) for code in orders}
    powers = {
        c: np.power.outer(values[c] - means[c], np.arange(2, orders[c] + 1)).sum(axis=0) for c in orders
    }
    exact = yield from pool.total({c: np.array(list(map(Fraction, powers[c])), object) for c in orders})
    return tuple((code, Moments(int(count), means[code], tuple(map(float, exact[code])))) for code in orders)
