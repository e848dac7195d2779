"""Auto for minibatch gradients or sampled clients, where the loss may not be convex.

docs/auto-networks.md states the method. A round is one exchange:

1. Clients take clipped SCAFFOLD steps with path controls, at a step that follows the curvature. About once
   in 40 steps they first probe that curvature, and their loss.
2. If the loss has risen by more than its noise, the round is undone and the steps are halved.
3. The server adds Nesterov momentum, and whitens the update of each weight matrix.
4. The model that it reports is a running average of the clients' mean endpoints.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import numpy as np

from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.reduce import MEAN, SUM
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.averaging import Average
from fedkeel.methods.base import Clients, Method, Observed
from fedkeel.methods.curvature_step import Pace, Scale, measure, step_and_clip
from fedkeel.methods.local import spread
from fedkeel.methods.noisy_guard import NoisyGuard
from fedkeel.methods.settling import Settling
from fedkeel.methods.site import Site
from fedkeel.methods.whitening import whiten
from fedkeel.vector import Scalar, Vector

LOCAL_STEPS = 40
STEPS_PER_PROBE = 40  # a probe takes three batches, so probing adds 7.5% to the local work
MOMENTUM = 0.7
MOMENTUM_ROUNDS = 5  # the first changes are mostly drift, which momentum would repeat


@saved_as("auto_stochastic.Memory")
class ClientMemory(NamedTuple):
    control: Vector
    scale: Scale


class Reply(NamedTuple):
    change: Annotated[Vector, MEAN]
    square: Annotated[Scalar, MEAN]
    control_change: Annotated[Vector, SUM]
    step: Annotated[Scalar, MEAN]
    loss: Annotated[Scalar, MEAN] = None
    scale: Annotated[Scale | None, MEAN] = None


@saved_as("auto_stochastic.State")
class State(NamedTuple):
    model: Vector
    point: Vector  # where the clients start next
    velocity: Vector
    control: Vector
    rounds: int  # those that count in `model`
    fallback: Average  # the average of the rounds that a later loss has vouched for
    scale: Scale
    guard: NoisyGuard
    settling: Settling


@dataclass(frozen=True, kw_only=True)
class StochasticAuto(Method):
    """What `fk.Auto` runs when it is given a `batch_size`, or when clients are sampled."""

    batch_size: int | None = None
    local_steps: int | None = None

    adaptive: ClassVar[bool] = True
    rational: ClassVar[bool] = False
    updates: ClassVar = ("change", "control_change")
    vectors_down: ClassVar[int] = 2

    def client(
        self, site: Site, own: ClientMemory, x: Vector, control: Vector, pooled: Scale, pace: Pace
    ) -> tuple[Reply, ClientMemory]:
        step, clip = step_and_clip(x, own.scale, pooled, pace)
        terms: dict[str, Any] = {"offset": control - own.control, "clip": clip, "mean_gradient": True}
        path = site.descend(x, step, self.steps, batch_size=self.batch_size, **terms)
        change, mean = path.end - x, path.mean_gradient
        assert mean is not None
        return Reply(change, change.square(), mean - own.control, step), own._replace(control=mean)

    def client_probe(
        self, site: Site, own: ClientMemory, x: Vector, *message: Any
    ) -> tuple[Reply, ClientMemory]:
        loss, scale = measure(site, x, self.batch_size)
        reply, own = self.client(site, own._replace(scale=scale), x, *message)
        return reply._replace(loss=loss, scale=scale), own

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        guard, average = state.guard, Average(state.model, jax.tree.leaves(clients.buffers), state.rounds)
        probing = state.rounds % math.ceil(STEPS_PER_PROBE / self.steps) == 0
        pace = Pace.after(state.rounds, guard.gain, state.settling.gain, self.batch_size is not None)
        client = self.client_probe if probing else self.client
        try:
            reply = clients.exchange(client, state.point, state.control, state.scale, pace)  # 1
        except NonFiniteReply:
            if guard.exhausted:
                raise
            return _undo(clients, state, guard.rejected()), {"accepted": False}

        observed = {"accepted": True, "step": reply.step, **spread(reply.change, reply.square)}
        if probing:  # 2
            guard, accepted = guard.judge(float(reply.loss))
            observed |= {"accepted": accepted, "batch_loss": reply.loss, "curvature": reply.scale.curvature}
            if not accepted:
                clients.discard()
                return _undo(clients, state, guard), observed
            scale = state.scale.following(reply.scale, state.guard.judged)
            state = state._replace(fallback=average, scale=scale, guard=guard)

        momentum = MOMENTUM * min(state.rounds / MOMENTUM_ROUNDS, guard.gain)  # 3
        velocity = momentum * state.velocity + reply.change
        move = whiten(momentum * velocity + reply.change, state.point)
        average = average.including(state.point + reply.change, jax.tree.leaves(clients.buffers))  # 4
        return _reporting(clients, state, average)._replace(
            point=state.point + move,
            velocity=velocity,
            control=state.control + reply.control_change,
            settling=state.settling.after(move, state.rounds),
        ), observed

    def memory(self, model: Vector) -> ClientMemory:
        zero = np.zeros((), np.promote_types(model.leaves[0].dtype, np.float32))
        return ClientMemory(model.zeros(), Scale(zero, zero))

    def holding_back(self, own: ClientMemory, update: str, unsent: Vector) -> ClientMemory | None:
        return own._replace(control=own.control - unsent) if update == "control_change" else None

    def start(self, clients: Clients, model: Vector) -> State:
        zero, first = model.zeros(), Average(model, jax.tree.leaves(clients.buffers), 0)
        return State(model, model, zero, zero, 0, first, Scale(), NoisyGuard(), Settling(zero))

    @property
    def steps(self) -> int:
        return self.local_steps or LOCAL_STEPS

    @property
    def label(self) -> str:
        return super().label.removeprefix("Stochastic")


def _undo(clients: Clients, state: State, guard: NoisyGuard) -> State:
    state = _reporting(clients, state, state.fallback)
    return state._replace(point=state.model, velocity=state.model.zeros(), guard=guard)


def _reporting(clients: Clients, state: State, average: Average) -> State:
    """The state that reports this average. Its buffers become the model's."""
    clients.buffers = jax.tree.unflatten(jax.tree.structure(clients.buffers), average.buffers)
    return state._replace(model=average.model, rounds=average.rounds)
