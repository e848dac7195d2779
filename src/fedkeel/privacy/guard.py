"""What judges one request at a site. This one suits a site's own model; `tables.guard` adds to it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedkeel.privacy.limits import Declined, Refusal
from fedkeel.privacy.pool import Pool, Pooling
from fedkeel.privacy.shares import Flaw


class Guard:
    """Its checks raise `Refusal`. Those that need totals are generators, and end alike at every site.

    Args:
        admitted: what has passed in this session, which every site of the pool knows alike.
        dry: whether nothing will be released, so that nothing is to be remembered.
    """

    rows_chosen = b""
    """Changes when the guard lets a request use other rows than before."""

    def __init__(self, sources: Mapping[str, Any], pool: Pool, admitted: dict[Any, Any], dry: bool) -> None:
        self.sources, self.pool, self.admitted, self.dry = sources, pool, admitted, dry

    @property
    def together(self) -> list[str]:
        """The hospitals that a request must treat alike, unless they may be shown apart."""
        return [hospital for site in self.pool.group for hospital in self.pool.hospitals[site]]

    def admit(self, disclosure: Any, apart: bool = False) -> Pooling[None]:
        """`apart` says that the reply shows hospitals apart, whatever its task has declared."""
        yield from ()
        if disclosure is not None:
            raise Declined("it joined to train a model, and offers no table")
        if apart:
            self.require_own_figures("the request shows sites apart")

    def require_own_figures(self, cause: str) -> None:
        if self.pool.secure and not self.pool.limits.own_figures:
            raise Refusal(f"{cause}, and for that every site would have to join with --own-figures")

    def check_batch(self, rows: int, parameters: int) -> None:
        """The gradient of one row is that row, scaled. Each other site of the group adds a row at least."""
        self.pool.limits.check_rows(rows + len(self.pool.group) - 1, 0, "a batch")

    def key(self, key: Any) -> Any:
        """The key of this site's batches, given the analyst's."""
        return key

    def flaw(
        self, disclosure: Any, models: Mapping[str, Sequence[np.ndarray]] | None, apart: bool
    ) -> Pooling[Flaw | None]:
        """Why the sums must be held back at these models of each hospital, or at those declared."""
        yield from ()
        return None

    def screened(self, disclosure: Any, released: Any) -> Pooling[Any]:
        """What may leave of a total that the sites have read."""
        yield from ()
        return released
