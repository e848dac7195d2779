"""The modes of a round at real sites that show only totals, and whose memory the server cannot set.

The sites run the method's own rounds on their curvature at the model, from one push. The server's states
then follow a linear recurrence, whose roots are the modes (dynamic mode decomposition, with delays).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fedkeel.analysis.curvature import Curvature
from fedkeel.analysis.derivative import Derivative
from fedkeel.analysis.frozen import ROUND, ExactSite, Frozen, System
from fedkeel.analysis.spectrum import Spectrum
from fedkeel.engines.choice import connect
from fedkeel.engines.eager_site import EagerSite
from fedkeel.exchange.task import ClientFunction, Task, task_and_name
from fedkeel.krylov import probe
from fedkeel.methods.base import Clients
from fedkeel.methods.descent import LocalOptimizer, LoopState
from fedkeel.methods.site import Batches, Site
from fedkeel.problems.problem import Problem
from fedkeel.vector import Vector, on_host

ROUNDS, FEWEST_ROUNDS = 60, 12
RANGE = 1e6  # by which the push may grow or shrink before rounding would hide the other modes
DELAYS = 8
MOST_GROWTH = 10  # of an error over one site's local steps, beyond which that site withholds its reply
FAR = 1e100  # a length beside which controls and anchors vanish
RESOLVED = 1e-8  # the share of the states below which a direction or a mode is taken for rounding


class _HeldSite(ExactSite):
    """A real site with the loss ½ vᵀH v. Whatever tells it from the others is read from the real one."""

    def __init__(self, site: EagerSite, at: Vector) -> None:
        self.real, self.matrix = site, np.asarray(site.hessian(at), float)
        problem = Problem(Frozen(), [self.matrix.dot], at.zeros().tree).replaced(rows=np.array([site.rows]))
        super().__init__(problem, 0, site.key, None, weight=site.weight)
        del self.index
        self.key = site.key

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def _local_loop(self, optimizer: LocalOptimizer, state: LoopState, batches: Batches) -> LoopState:
        """Steps that blow up do so along the site's stiffest direction, which may be one patient's row."""
        before = optimizer.init(state.model.like(np.linalg.eigh(self.matrix)[1][:, -1] * FAR))
        after = super()._local_loop(optimizer, before, batches)
        end = super()._local_loop(optimizer, state, batches)
        return end if after.model.norm() <= MOST_GROWTH * FAR else end._replace(model=end.model * np.nan)


@dataclass(frozen=True)
class OnCurvature(Task):
    """Another task, run on the loss ½ vᵀH_i v, with the site's Hessian H_i at a given model."""

    task: Task
    name: str

    def client(self, site: Site, memory: Any, at: Vector, *message: Any) -> tuple[Any, Any]:
        assert isinstance(site, EagerSite)
        task_and_name(client := getattr(self.task, self.name))
        return client(_HeldSite(site, at), memory, *message)


class _HeldClients:
    def __init__(self, clients: Clients, at: Vector) -> None:
        self.clients, self.at = clients, at

    def exchange(self, client: ClientFunction, *message: Any) -> Any:
        return self.clients.exchange(OnCurvature(*task_and_name(client)).client, self.at, *message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.clients, name)


def spectrum_from_totals(derivative: Derivative, curvature: Curvature) -> Spectrum:
    """`derivative` need only show which parts of the state matter.

    Raises `NonFiniteReply` if a site withholds its reply.
    """
    states = _states(derivative, curvature)
    modes, shorter = (_modes(part) for part in (states, states[: max(3 * len(states) // 4, 3)]))
    leading = complex(modes[0])
    tolerance = max(abs(abs(leading) - abs(shorter[0])), RESOLVED)
    grows = abs(leading) > 1 + RESOLVED
    return Spectrum(modes, curvature.flat_directions > 0, "method" if grows else None, leading, tolerance)


def _states(derivative: Derivative, curvature: Curvature) -> np.ndarray:
    method, layout, at, flat = derivative.method, derivative.layout, curvature.at, curvature.flat
    engine = connect(curvature.problem, method)
    clients = cast(Clients, _HeldClients(engine, at))
    push = probe(at.size) + curvature.softest / 2
    state = method.start(clients, at.like(push - flat @ (flat.T @ push)))
    at_server = {part: scale for part, scale in layout.scales.items() if not layout.in_memory(part)}
    states: list[np.ndarray] = []
    while len(states) < FEWEST_ROUNDS or (
        len(states) < ROUNDS and 1 / RANGE < np.linalg.norm(states[-1]) < RANGE
    ):
        engine.begin(ROUND)
        state = on_host(method.round(clients, state)[0])
        states.append(layout.flat(System.of(state, derivative.rest.memory), at_server))
    return np.array(states)


def _modes(states: np.ndarray) -> np.ndarray:
    """The roots of the recurrence, the largest first, without those that explain nothing of the states."""
    delays = min(max(DELAYS, len(states) // (states.shape[1] + 1)), len(states) // 3)
    windows = np.hstack([states[lag : len(states) - delays + lag + 1] for lag in range(delays)])
    lengths = np.linalg.norm(windows[:-1], axis=1, keepdims=True) + np.finfo(float).tiny
    before, after = windows[:-1] / lengths, windows[1:] / lengths
    left, singular, right = np.linalg.svd(before, full_matrices=False)
    kept = singular > RESOLVED * singular[0]
    if not kept.any():
        return np.zeros(1, complex)
    values, vectors = np.linalg.eig(right[kept] @ after.T @ left[:, kept] / singular[kept])
    amounts = np.abs(np.linalg.lstsq(vectors, right[kept] @ before[-1], rcond=None)[0])
    values = values[amounts >= 1e4 * RESOLVED * amounts.max()].astype(complex)
    return values[np.lexsort((-values.imag, -np.abs(values)))]
