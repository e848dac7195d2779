"""A method's own round, run on clients whose curvature is held at one model.

Each client's loss is ½ vᵀH_i v in the distance v from that model. A round then rests at zero, memory and
all, just as it rests at its fixed point on the real losses, and so that point need not be searched for.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedkeel.analysis.curvature import Curvature
from fedkeel.engines.compiler import Tuning, compiled
from fedkeel.engines.eager import EagerEngine, collect
from fedkeel.engines.eager_site import EagerSite
from fedkeel.engines.engine import PartialSum
from fedkeel.engines.group import cohort_order
from fedkeel.engines.schedule import Schedule
from fedkeel.engines.store import Store
from fedkeel.engines.traced import Federated, Whole, whole_round
from fedkeel.exchange.request import Request
from fedkeel.methods.base import Method
from fedkeel.methods.site import Batches
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem
from fedkeel.randomness import seed_key
from fedkeel.vector import Vector, is_traced, on_host

ROUND = 3
"""The round that a verdict is about: late enough to be past what a method does only at its start."""
KEY = seed_key(0)
SMALLEST = 1e-300


class System(NamedTuple):
    """Everything that one round hands to the next."""

    model: Vector
    server: Any
    """The rest of the server's state."""
    memory: Any
    """The clients' memory, with a leading axis over them."""

    @classmethod
    def of(cls, state: Any, memory: Any) -> System:
        return cls(state.model, state._replace(model=None), memory)

    @property
    def state(self) -> Any:
        return self.server._replace(model=self.model)


@dataclass(frozen=True)
class Frozen(Objective):
    """A client's data is its Hessian as a single row, or a function that multiplies by it."""

    on_threads: bool = False

    def threaded(self, problem: Any) -> bool:
        return self.on_threads

    def count_rows(self, name: str, data: Any) -> int:
        return 1

    def gradient(self, x: Vector, batch: Any, weights: Any) -> Vector:
        return x.like(batch(x.flat()) if callable(batch) else batch[0] @ x.flat())

    def loss(self, x: Vector, batch: Any, weights: Any) -> Any:
        return self.gradient(x, batch, weights).dot(x) / 2

    def hessian_product(self, x: Vector, direction: Vector, batch: Any, weights: Any) -> Vector:
        return self.gradient(direction, batch, weights)


@dataclass(frozen=True)
class FrozenOnRows(Objective):
    """`Frozen` with its products taken on the clients' real rows, or on batches of them."""

    objective: Objective
    at: Any
    """The model, flat and in its own precision. The state is in float64."""
    hessians: Any = None
    """Each client's, where they are held at that precision."""

    def without_rows(self, quantity: str, client: Any, *vectors: Vector) -> Vector | None:
        if self.hessians is None or quantity != "gradient":
            return None
        return vectors[0].like(jnp.asarray(self.hessians)[client] @ vectors[0].flat())

    def gradient(self, x: Vector, batch: Any, weights: Any) -> Vector:
        model = x.map(lambda leaf: leaf.astype(self.at.dtype)).like(self.at)
        weights = None if weights is None else weights.astype(self.at.dtype)
        scale = 1.0 if self.at.dtype == float else abs(x.flat()).max() + SMALLEST
        image = self.objective.hessian_product(model, model.like((x / scale).flat()), batch, weights)
        return x.like(image.flat()) * scale  # float32 would lose a tiny vector

    def take(self, data: Any, rows: Any) -> Any:
        return self.objective.take(data, rows)

    loss = Frozen.loss
    hessian_product = Frozen.hessian_product


class ExactSite(EagerSite):
    """It takes as many steps as its batches would give, each with the exact gradient."""

    def batch_rows(self, batches: Batches) -> list[np.ndarray | None]:
        return [None] * int(batches.steps)


class ExactGradients(EagerEngine):
    site_type = ExactSite

    def carry(self, request: Request, cohort: np.ndarray) -> PartialSum:
        if is_traced(request.message):  # a derivative belongs to the thread that takes it
            return collect(self.answers(request, cohort), self.problem.weights)
        return super().carry(request, cohort)


def _origin(model: Vector) -> Vector:
    return model.map(lambda leaf: np.zeros(leaf.shape))


def _frozen(curvature: Curvature, clients: Any, threaded: bool = False) -> Problem:
    real, origin = curvature.problem, _origin(curvature.at)
    return Problem(
        Frozen(threaded), dict(zip(real.names, clients, strict=True)), origin.tree, list(real.sizes)
    )


def frozen_problem(curvature: Curvature, on_rows: bool) -> Problem:
    """Clients whose data are their real rows, or else their Hessians."""
    real, at = curvature.problem, curvature.at
    if not on_rows:
        assert curvature.hessians is not None
        return _frozen(curvature, curvature.hessians[:, None])
    hessians = curvature.hessians if at.flat().dtype == float and not curvature.pooled_only else None
    objective = FrozenOnRows(real.objective.given(real.buffers, np.uint32(0)), at.flat(), hessians)
    return real.replaced(objective=objective, start=_origin(at), buffers=None, cache={})


class EagerRound:
    """In plain Python, which runs every method. Without `batches`, its gradients are exact."""

    def __init__(self, curvature: Curvature, batches: bool = False) -> None:
        real = curvature.problem
        threaded = curvature.hessians is None and real.objective.threaded(real)
        self.problem = _frozen(curvature, curvature.products, threaded).replaced(rows=real.rows)
        self.engine: type[EagerEngine] = ExactGradients
        if batches:
            on_rows = frozen_problem(curvature, True)
            self.problem = self.problem.replaced(objective=on_rows.objective, clients=on_rows.clients)
            self.engine = EagerEngine

    def start(self, method: Method) -> System:
        engine = self.engine(self.problem, method, 0)
        return self._system(engine, method.start(engine, self.problem.start))

    def __call__(
        self, method: Method, system: System, round_: int = ROUND, key: Any = KEY, cohort: Any = None
    ) -> System:
        engine = self.engine(self.problem, method, 0)
        if jax.tree.leaves(system.memory):
            engine.restore((i, jax.tree.map(lambda v, i=i: v[i], system.memory)) for i in range(engine.count))
        engine.begin(round_)
        engine.seed_key = key
        if cohort is not None:
            engine.cohort, engine.sampled = cohort, True
        return self._system(engine, method.round(engine, system.state)[0])

    def cost(self, method: Method) -> tuple[int, float]:
        """The exchanges of one round, and the passes that it makes over the rows."""
        engine = ExactGradients(self.problem, method, 0)
        state = self.start(method).state
        engine.begin(ROUND)
        method.round(engine, state)
        return engine.ledger.exchanges, engine.ledger.gradient_evaluations / int(self.problem.rows.sum())

    def _system(self, engine: EagerEngine, state: Any) -> System:
        engine.commit()
        memories = [engine.memory.get(i, engine.first_memory) for i in range(engine.count)]
        return System.of(on_host(state), jax.tree.map(lambda *leaves: np.array(leaves), *memories))


class CompiledRound:
    """For many clients or many steps. Another step or number of steps compiles nothing."""

    @staticmethod
    def serves(curvature: Curvature, method: Method) -> bool:
        """Whether there are matrices, or a JAX loss whose products on all rows can go inside the loop."""
        if curvature.hessians is not None:
            return True
        problem, objective = curvature.problem, curvature.problem.objective
        exact = curvature.sampled_rows is None and not (method.local_work and method.local_work.batch_size)
        plain = objective.jittable and not objective.convolves and objective.engine(problem) == "compiled"
        return exact and plain and len({leaf.dtype for leaf in curvature.at.leaves}) == 1

    def __init__(self, curvature: Curvature) -> None:
        problem = frozen_problem(curvature, curvature.hessians is None)
        groups = Schedule(problem, len(problem), None, 1).groups(np.arange(len(problem)))
        # Groups are filled up with absent clients, whose memory is no part of the system.
        order = cohort_order(groups, len(problem))
        call = compiled(_round, Tuning.USUAL if curvature.hessians is None else Tuning.QUICK)
        self._run = functools.partial(call, *jax.device_put((Federated(Store.of(problem), groups), order)))

    def __call__(self, method: Method, system: System, round_: int = ROUND, key: Any = KEY) -> System:
        return on_host(self._run(method, system, key, round_))


def _round(federated: Federated, order: Any, method: Method, system: System, key: Any, round_: Any) -> System:
    memory = [jax.tree.map(lambda v, g=group: v[g.indices], system.memory) for group in federated.groups]
    whole, _ = whole_round(federated, method, Whole(system.state, memory), key, round_)
    return System.of(whole.state, jax.tree.map(lambda *parts: jnp.concatenate(parts)[order], *whole.memory))
