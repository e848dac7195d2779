"""A federated problem: one objective, and each client's rows and weight."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from types import MappingProxyType
from typing import Any, cast

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.problems import arrays
from fedkeel.problems.divisor import RowCounts, check_no_hidden_divisor, check_not_a_sum, is_even, row_counts
from fedkeel.problems.jax_divisors import JaxDivisors
from fedkeel.problems.jax_loss import JaxLoss
from fedkeel.problems.jax_state import StatefulLoss, checked_buffers
from fedkeel.problems.keywords import wanted
from fedkeel.problems.names import leaf_names, matching
from fedkeel.problems.objective import Objective
from fedkeel.problems.pinned import Pinned
from fedkeel.problems.trial import telling_rows
from fedkeel.vector import Batch, Vector


class Problem:
    """Minimise Σ p_i f_i, where f_i is `loss` on client i's rows.

    Args:
        loss: `loss(params, batch)`, written in JAX: the mean of per-row losses over `batch`. It also
            receives those of `key`, `training` and `buffers` that it has as further arguments.
        clients: a list, or a name → value dict. A client is a tuple of arrays with rows on the first axis.
        params: the starting pytree. Its floating type, float32 or float64, is that of the whole run.
        weights: one positive number per client, as a list or by name. By default, what the loss
            divides by: its rows, or the sum of their weights or masks.
        buffers: a pytree of state that is not trained, such as BatchNorm's statistics. In training the loss
            then returns `(loss, new_buffers)`.
        couples_rows: True if the loss is not a mean over rows, as a contrastive one is not. Batches are then
            never padded or split.
        personal: patterns of dotted names, such as "head.*", for the parameters and buffers that stay with
            each client.
    """

    buffers: Any = None
    """What a model holds besides its trainable parameters. No method sees it."""

    personal: tuple[bool, ...] = ()
    """For each array of the parameters and then of the buffers, whether it stays with each client."""

    held_out: Mapping[str, Any] = MappingProxyType({})
    """At a real site, the held-out keywords of `fk.run` that its own function gave."""

    site_scores: tuple[str, ...] = ()
    """At the analyst, the held-out scores that every real site offers."""

    constants = ""
    """A digest of the numbers in a JAX loss, since a small penalty may not show in its value."""

    row_counts: RowCounts | None = None
    """What each row counts for, where the loss divides by something that it reads from the rows."""

    uneven = False
    """Whether some of these rows count for more than others."""

    sizes_known = True
    """Whether `rows` and `sizes` are each client's own. Secure sums show only their totals."""

    batch_size: int | None = None
    """That of the user's `DataLoader`s, which Auto takes where it needs minibatches."""

    _sized_by_loss = False

    connect: Callable[..., Any] | None = None
    """Where the rows are elsewhere: `connect(problem, method, seed, clients_per_round)` gives the engine."""

    def __init__(
        self,
        loss: Callable[..., Any] | Objective,
        clients: Sequence[Any] | Mapping[Any, Any],
        params: Any,
        weights: Sequence[Any] | Mapping[Any, Any] | None = None,
        *,
        buffers: Any = None,
        couples_rows: bool = False,
        personal: Iterable[str] | None = None,
    ) -> None:
        self.names, self.clients = named(clients)
        self.start = arrays.model(params, "params")
        if not isinstance(loss, Objective):
            self.clients = arrays.private(arrays.checked_clients(self.names, self.clients))
            self.buffers = checked_buffers(buffers)
            if callable(loss):
                loss = Pinned(loss, self.start, self.clients[0], self.buffers)
                self.constants = loss.constants
            if buffers is not None or (callable(loss) and wanted(loss)):
                loss = StatefulLoss.tried(loss, self.start, self.clients[0], self.buffers, couples_rows)
            else:
                loss = JaxLoss.checked(loss, self.start, self.clients[0], couples_rows)
        self.objective = loss
        self.keep_personal(personal)
        self.rows = np.array([loss.count_rows(*pair) for pair in zip(self.names, self.clients, strict=True)])
        if not self.rows.all():
            raise InputError(f"client {self.names[self.rows.argmin()]} has no rows; leave it out")
        self.sizes = self.rows if weights is None else checked_weights(weights, self.names)
        self.cache: dict[Any, Any] = {}  # what engines build from the rows, for the next run
        if self.constants and not couples_rows:
            self._weigh_jax_loss(weighted=weights is not None)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"<Problem: {len(self)} clients, {self.rows.sum()} rows, {self.start.size} parameters>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cache": {}}

    @cached_property
    def weights(self) -> np.ndarray:
        """The p_i, which sum to 1."""
        sizes = self.sizes.astype(object if self.exact else float)
        return sizes / (Fraction(sizes.sum()) if self.exact else sizes.sum())

    @property
    def simulated(self) -> bool:
        """Whether the rows are in this process, so that a trial run costs the sites nothing."""
        return self.connect is None

    @property
    def array_names(self) -> list[str]:
        """A dotted name for each array of the parameters, and then for each of the buffers."""
        return leaf_names(self.start.tree, self.buffers)

    @property
    def has_module(self) -> bool:
        return type(self).trained is not Problem.trained

    @property
    def exact(self) -> bool:
        """Whether runs are in fractions."""
        return self.start.leaves[0].dtype == object

    @property
    def double(self) -> bool:
        """Whether JAX needs its 64-bit mode."""
        return self.start.double

    @property
    def has_closed_form_hessian(self) -> bool:
        """Whether the loss is built in, as a table's is: smooth, in float64, with a closed-form Hessian."""
        kind = type(self.objective)
        built_in = not kind.jittable and kind.hessian is not Objective.hessian
        return built_in or (not self.simulated and self.double)

    def _weigh_jax_loss(self, weighted: bool) -> None:
        objective = cast(JaxLoss, self.objective).evaluating()
        x, trial = arrays.nudged(self.start), telling_rows(self.clients)

        def loss(batch: Batch) -> float:
            with jax.enable_x64(self.double):
                return float(objective.loss(x, batch, None))

        with contextlib.suppress(TypeError, IndexError):  # it takes batches of one size only
            divisors = JaxDivisors(objective.mean, x)
            counts = row_counts(divisors, loss, trial, self.tolerance, not weighted)
            self.count_rows_by(counts, weighted)
            if counts is None and not weighted and objective.is_coupled(self):
                if not self.sums_are_alike:
                    check_not_a_sum(loss, trial)
                check_no_hidden_divisor(divisors, loss, trial, self.tolerance)

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding explains between two ways to compute a loss."""
        return 1e-11 if self.double else 2e-5

    @property
    def sums_are_alike(self) -> bool:
        """Whether a sum over rows is one multiple of the mean at every client. A real site cannot tell."""
        return bool(self.rows.max() == 1 or (len(self) > 1 and self.rows.min() == self.rows.max()))

    def count_rows_by(self, counts: RowCounts | None, weighted: bool = False) -> None:
        """Weigh each client by what its rows count for, unless the user has `weighted` the clients."""
        if counts is None:
            return
        each = [counts.of(client) for client in self.clients]
        totals = np.array([own.sum() for own in each])
        if not totals.all():
            raise InputError(
                f"the loss ignores every row of client {self.names[totals.argmin()]}; leave that client out"
            )
        self.row_counts, self.uneven = counts, not is_even(np.concatenate(each))
        if self.uneven:
            self.cache.update({("counts", slot): own / own.mean() for slot, own in enumerate(each)})
        vars(self).pop("weights", None)
        if not weighted and (totals != self.rows).any():
            self.sizes, self._sized_by_loss = totals, True

    def keep_personal(self, patterns: Iterable[str] | None) -> None:
        """Let the arrays that these patterns name stay with each client, beside any that do already."""
        if patterns is not None and any(named := matching(patterns, self.array_names)):
            self.personal = tuple(map(any, zip(named, self.personal or named, strict=True)))

    def count_every_row(self) -> None:
        """Called where all rows will be read in any case, so that no client's weight rests on a sample."""

    def relative_counts(self, slot: int) -> np.ndarray | None:
        """What each row of a client counts for, over their mean; None if all rows count alike."""
        if self.uneven and self.row_counts and ("counts", slot) not in self.cache:
            own = self.row_counts.of(self.clients[slot])
            self.cache["counts", slot] = own / own.mean()
        return self.cache.get(("counts", slot))

    def frozen(self) -> str:
        """A digest of what the model holds but does not train, which real sites must agree on."""
        return cast(Pinned, cast(JaxLoss, self.objective).function).frozen() if self.constants else ""

    def model(self, params: Any, what: str = "start") -> Vector:
        """A user's `params` as a vector of this problem's shapes and types; None is the start."""
        return self.start if params is None else arrays.model_like(params, self.start, what)

    def replaced(self, **changes: Any) -> Problem:
        """A copy with other attributes, which shares the rows that it keeps."""
        problem = copy.copy(self)
        vars(problem).pop("weights", None)
        vars(problem).update({"cache": self.cache, **changes})  # copying, like pickling, drops the cache
        return problem

    def subset(self, indices: Iterable[int]) -> Problem:
        """The problem of some clients alone."""
        chosen = list(indices)
        return self.replaced(
            names=[self.names[i] for i in chosen],
            clients=[self.clients[i] for i in chosen],
            rows=self.rows[chosen],
            sizes=self.sizes[chosen],
            cache={},
        )

    def in_loop(self, batch_size: int) -> Objective | None:
        """The objective around which an eager site compiles its local steps on such batches, if any."""
        return self.objective if self.objective.loops else None

    def recheck(self) -> None:
        """Called before a run and each eager exchange, in case the user's code has changed its ways."""

    def trained(self, params: Any, buffers: Any) -> Any:
        """The user's model object with these values in it."""
        raise AttributeError("only a problem from fk.from_torch has a module; use result.params")

    def fingerprint(self) -> str:
        """A digest of the rows, the weights and the loss, which is known by what it computes."""
        objective = self.objective.given(self.buffers, np.uint32(0))
        batch = objective.take(self.clients[0], np.arange(min(self.rows[0], 8)))
        with jax.enable_x64(self.double):
            loss = objective.loss(arrays.nudged(self.start), batch, None)
        # The rows and the loss already say what each row counts for, unless that moves the weights.
        sizes = self.rows if self._sized_by_loss and is_even(self.sizes / self.rows) else self.sizes
        return arrays.digest((self.names, self.clients, sizes, self.constants, self.rounded(loss)))

    def rounded(self, value: Any) -> str:
        """The digits of a computed number that do not depend on the order of its sums."""
        return f"{float(value):.{10 if self.double else 4}e}"

    def in_fractions(self) -> Problem:
        if not self.objective.rational:
            raise InputError(
                "the exact engine runs quadratics and dense gaussian models; this loss is neither"
            )
        clients, start, sizes = jax.tree.map(arrays.fractions, (self.clients, self.start, self.sizes))
        return self.replaced(clients=clients, start=start, sizes=sizes)


def named(clients: Sequence[Any] | Mapping[Any, Any]) -> tuple[list[str], list[Any]]:
    """The clients' names and values. Those of a list are named by position."""
    if not isinstance(clients, Iterable) or isinstance(clients, str):
        raise InputError(f"clients must be a list or a name → value dict, not {type(clients).__name__}")
    pairs = list(clients.items() if isinstance(clients, Mapping) else enumerate(clients))
    if not pairs:
        raise InputError("there are no clients; give at least one")
    return [str(name) for name, _ in pairs], [value for _, value in pairs]


def checked_weights(weights: Sequence[Any] | Mapping[Any, Any], names: list[str]) -> np.ndarray:
    if isinstance(weights, Mapping):
        by_name = {str(name): weight for name, weight in weights.items()}
        if odd := set(names) ^ set(by_name):
            raise InputError(f"weights and clients must have the same names; only one has {min(odd)!r}")
        weights = [by_name[name] for name in names]
    values = arrays.numeric(weights, "weights")
    if values.shape != (len(names),):
        raise InputError(f"weights must hold one number for each of {len(names)} clients, not {values.shape}")
    if not (values > 0).all():
        raise InputError(
            f"the weight of client {names[values.argmin()]} is {values.min()}; it must be above 0"
        )
    return values
