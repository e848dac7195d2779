"""A federated problem: one objective, and each client's rows and weight."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import jax
import numpy as np

from fedkeel.errors import InputError
from fedkeel.problems import arrays
from fedkeel.problems.jax_loss import JaxLoss
from fedkeel.problems.jax_state import StatefulLoss, checked_buffers
from fedkeel.problems.keywords import wanted
from fedkeel.problems.objective import Objective
from fedkeel.problems.pinned import Pinned
from fedkeel.vector import Vector


class Problem:
    """Minimise Σ p_i f_i, where f_i is `loss` on client i's rows.

    Args:
        loss: `loss(params, batch)`, written in JAX: the mean of per-row losses over `batch`. It also
            receives those of `key`, `training` and `buffers` that it has as further arguments.
        clients: a list, or a name → value dict. A client is a tuple of arrays with rows on the first axis.
        params: the starting pytree. Its floating type, float32 or float64, is that of the whole run.
        weights: one positive number per client, as a list or by name. By default, its rows.
        buffers: a pytree of state that is not trained, such as BatchNorm's statistics. In training the loss
            then returns `(loss, new_buffers)`.
        couples_rows: True if the loss is not a mean over rows, as a contrastive one is not. Batches are then
            never padded or split.
    """

    buffers: Any = None
    """What a model holds besides its trainable parameters. No method sees it."""

    constants = ""
    """A digest of the numbers in a JAX loss, since a small penalty may not show in its value."""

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
        self.rows = np.array([loss.count_rows(*pair) for pair in zip(self.names, self.clients, strict=True)])
        if not self.rows.all():
            raise InputError(f"client {self.names[self.rows.argmin()]} has no rows; leave it out")
        self.sizes = self.rows if weights is None else checked_weights(weights, self.names)
        self.cache: dict[Any, Any] = {}  # what engines build from the rows, for the next run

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
        return built_in or (self.connect is not None and self.double)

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
        """Called before each eager exchange, in case the user's code now computes something else."""

    def trained(self, params: Any, buffers: Any) -> Any:
        """The user's model object with these values in it."""
        raise AttributeError("only a problem from fk.from_torch has a module; use result.params")

    def fingerprint(self) -> str:
        """A digest of the rows, the weights and the loss, which is known by what it computes."""
        objective = self.objective.given(self.buffers, np.uint32(0))
        batch = objective.take(self.clients[0], np.arange(min(self.rows[0], 8)))
        with jax.enable_x64(self.double):
            loss = objective.loss(arrays.nudged(self.start), batch, None)
        return arrays.digest((self.names, self.clients, self.sizes, self.constants, self.rounded(loss)))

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
