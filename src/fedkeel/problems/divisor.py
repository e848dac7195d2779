"""What a user's loss divides by, which is how much each row counts in the pooled loss.

A mean divides by the rows. With class weights, masks or ignored targets a loss is Σ ℓ_r / Σ w_r, and then
the pooled loss weighs a client, or a batch, by its Σ w_r. The w_r are read from the loss's own division,
and not inferred by comparing clients, so that a real site finds its own alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.vector import Array, Batch, namespace

MOST_REPEATED_ROWS = 16
LEAST_GROWTH = 1e-3  # of the loss when its rows are repeated, from which it is taken for a sum
FLOOR_ERROR = 1e-5  # what an ε in the divisor, against 0/0, may change the loss by

Loss = Callable[[Batch], float]
"""The loss of a batch at one trial model, in evaluation mode."""


class Divisors(ABC):
    """The numbers that a loss divides by and that come from its rows alone, the last first."""

    @abstractmethod
    def of_batch(self, batch: Batch) -> np.ndarray: ...

    @abstractmethod
    def of_rows(self, client: Batch, which: int) -> np.ndarray:
        """What each row adds to one of them."""

    @abstractmethod
    def follow_the_model(self, batch: Batch) -> bool:
        """Whether the loss also divides by something that parameters move, as a Dice loss does."""


class RowCounts(NamedTuple):
    """The divisor that makes the loss a weighted mean."""

    divisors: Divisors
    which: int

    def of(self, client: Batch) -> np.ndarray:
        return self.divisors.of_rows(client, self.which)


def one_rows_part(of_copies: Callable[[int], Array]) -> Array:
    """From the divisor of so many copies of a row. A difference cancels a floor or an ε that avoids 0/0."""
    two, four = of_copies(2), of_copies(4)
    # Where only the smaller lies on a floor of 1, the larger is the true one.
    return namespace(two).where((two == 1) & (four > 1), four / 4, (four - two) / 2)


def row_counts(
    divisors: Divisors, loss: Loss, trial: Batch, tolerance: float, strict: bool
) -> RowCounts | None:
    """The divisor under which the losses of the trial's parts add up to that of the whole, if there is one.

    If rows count unequally and yet none does, no weights give the pooled loss; `strict` refuses that.
    """
    if not len(totals := divisors.of_batch(trial)):
        return None
    rows = len(jax.tree.leaves(trial)[0])
    parts = [np.arange(rows // 2), np.arange(rows // 2, rows), np.arange(0, rows, 2), np.arange(1, rows, 2)]

    def adds_up(counts: np.ndarray) -> bool:
        counted = [part for part in parts if counts[part].any()]
        # Each part goes in twice, since some losses take no lone row.
        total = sum(counts[part].sum() * loss(_at(trial, np.tile(part, 2))) for part in counted)
        return not counted or bool(np.isclose(total / (2 * counts.sum()), loss(trial), tolerance, 0))

    uneven, tolerance = False, max(tolerance, FLOOR_ERROR)
    for which, total in enumerate(totals):
        counts = divisors.of_rows(trial, which)
        if counts.min() >= 0 and np.isclose(counts.sum(), total * counts.any(), 1e-4, 0) and total >= 0:
            if counts.any() and adds_up(counts):
                return RowCounts(divisors, which)
            uneven |= not is_even(counts)
    if strict and uneven and not adds_up(np.ones(rows)):
        raise InputError(
            "the loss divides only a part of itself by its class weights or unmasked targets, so no weights "
            "of the clients give the pooled loss. Divide every term by the same number, such as the rows; "
            "or give weights=, to minimise that weighted mean of the clients' own losses"
        )
    return None


def check_no_hidden_divisor(divisors: Divisors, loss: Loss, trial: Batch, tolerance: float) -> None:
    """Refuse a weighted mean whose divisor could not be read. Repeating a part of the rows shows one."""
    rows = np.arange(len(jax.tree.leaves(trial)[0]))
    first, second = np.array_split(rows, 2)
    if not len(second) or divisors.follow_the_model(trial):
        return
    a, b, both, more = (
        loss(_at(trial, np.concatenate(parts)))
        for parts in [(first, first), (second, second), (first, second), (first, first, second)]
    )
    if a == b or np.isclose(both, (len(first) * a + len(second) * b) / len(rows), 10 * tolerance, 0):
        return
    share = (both - b) / (a - b)
    if 0 <= share <= 1 and np.isclose(more * (1 + share), 2 * share * a + (1 - share) * b, tolerance, 0):
        raise InputError(
            "the loss is a weighted mean of its rows, but what it divides by cannot be read, and the pooled "
            "loss needs that. Write it as `total / weights.sum()`, or give each client's sum as weights="
        )


def check_not_a_sum(loss: Loss, trial: Batch, noise: float = 0) -> None:
    """Repeating its rows leaves a mean as it is, and raises a contrastive loss as a logarithm."""
    rows = np.arange(min(len(jax.tree.leaves(trial)[0]), MOST_REPEATED_ROWS))
    once, twice, thrice = (loss(_at(trial, np.tile(rows, copies))) for copies in (1, 2, 3))
    growth = twice - once
    if abs(growth) > max(LEAST_GROWTH * abs(once), 10 * noise) and 0.8 < (thrice - twice) / growth < 1.2:
        raise InputError(
            "the loss is a sum over its rows, which would weigh large clients twice. Give their mean, with "
            'reduction="mean" or by dividing by the rows, and multiply any step by the rows of a batch'
        )


def is_even(counts: np.ndarray) -> bool:
    return bool(np.allclose(counts, counts[0], rtol=1e-6, atol=0))


def _at(batch: Batch, rows: np.ndarray) -> Batch:
    return jax.tree.map(lambda column: column[rows], batch)
