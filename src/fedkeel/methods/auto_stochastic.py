"""Auto for minibatch gradients or sampled clients, where the loss may not be convex. A round is one exchange.

Clients take clipped SCAFFOLD steps with path controls, at a step that follows the curvature they measure.
The server adds Nesterov momentum and whitens the update of each weight matrix. The model that it reports
is a running average of the clients' mean endpoints. A round that raises the loss by more than its noise
is undone, and the steps are halved; so they are when the model only circles.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import numpy as np

from fedkeel.errors import NonFiniteReply
from fedkeel.exchange import MEAN, SUM
from fedkeel.methods.base import Clients, Method, Observed
from fedkeel.methods.local import spread
from fedkeel.methods.local_solver import bend, quotient
from fedkeel.methods.noisy_guard import NoisyGuard
from fedkeel.methods.settling import Settling
from fedkeel.methods.site import Site
from fedkeel.methods.whitening import whiten
from fedkeel.values import check_count
from fedkeel.vector import Vector, maximum, minimum, where

LOCAL_STEPS = 40
STEPS_PER_PROBE = 40  # a probe takes three batches, so probing adds 7.5% to the local work
STEP = 1.3  # over the curvature; 2 is the edge of stability
REACH = 0.1  # the longest local step as a share of the model's length, where curvature says too little
MOMENTUM = 0.7
MOMENTUM_ROUNDS = 5  # the first changes are mostly drift, which momentum would repeat
AVERAGE_POWER = 8  # round t weighs about t⁸ in the reported model
DECAY_ROUNDS = 100
LOOSENING_ROUNDS = 40
RISE = 0.5
FALL_ROUNDS = 6
SHORTEST_CLIP = 1e-15


class Scale(NamedTuple):
    """What sets a local step's size and its greatest length. Zero is unknown."""

    curvature: Any = 0.0
    gradient_square: Any = 0.0


class Pace(NamedTuple):
    gain: Any
    """The factor on the step."""
    slack: Any
    """The clip, in lengths of a usual gradient."""


class Memory(NamedTuple):
    control: Vector
    scale: Scale


class Reply(NamedTuple):
    change: Annotated[Vector, MEAN]
    square: Annotated[Any, MEAN]
    control_change: Annotated[Vector, SUM]
    step: Annotated[Any, MEAN]
    loss: Annotated[Any, MEAN] = None
    scale: Annotated[Scale | None, MEAN] = None


class Average(NamedTuple):
    model: Vector
    buffers: list[Any]
    rounds: int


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

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, optional=True)
        check_count("local_steps", self.local_steps, optional=True)

    @property
    def steps(self) -> int:
        return self.local_steps or LOCAL_STEPS

    @property
    def label(self) -> str:
        return super().label.removeprefix("Stochastic")

    def memory(self, model: Vector) -> Memory:
        zero = np.zeros((), np.promote_types(model.leaves[0].dtype, np.float32))
        return Memory(model.zeros(), Scale(zero, zero))

    def start(self, clients: Clients, model: Vector) -> State:
        zero, first = model.zeros(), Average(model, jax.tree.leaves(clients.buffers), 0)
        return State(model, model, zero, zero, 0, first, Scale(), NoisyGuard(), Settling(zero))

    def client(
        self, site: Site, own: Memory, x: Vector, control: Vector, pooled: Scale, pace: Pace
    ) -> tuple[Reply, Memory]:
        curvature, square = map(maximum, own.scale, pooled)  # a stiff client slows only itself
        length, reach = square**0.5, pace.gain * REACH * maximum(x.norm(), 1)
        step = where(curvature > 0, quotient(pace.gain * STEP, curvature), quotient(reach, length))
        path = site.descend(
            x,
            step,
            self.steps,
            batch_size=self.batch_size,
            offset=control - own.control,
            clip=minimum(pace.slack * length, quotient(reach, step)) + SHORTEST_CLIP,
            mean_gradient=True,
        )
        change, mean = path.end - x, path.mean_gradient
        assert mean is not None
        return Reply(change, change.square(), mean - own.control, step), own._replace(control=mean)

    def client_probe(self, site: Site, own: Memory, x: Vector, *message: Any) -> tuple[Reply, Memory]:
        """`client`, after two steps of power iteration on minibatch Hessians from a minibatch gradient."""
        loss, gradient = site.loss_and_gradient(x, self.batch_size)
        image = gradient
        for _ in range(2):
            image = bend(site, x, image * quotient(1, image.norm()), self.batch_size)
        scale = Scale(image.norm(), gradient.square())
        reply, own = self.client(site, own._replace(scale=scale), x, *message)
        return reply._replace(loss=loss, scale=scale), own

    def _pace(self, state: State) -> Pace:
        """Half steps at first, as a new network's curvature soon rises; later, a decay against noise."""
        decay = 1.0 if self.batch_size is None else (1 + state.rounds / DECAY_ROUNDS) ** -0.5
        gain = state.guard.gain * state.settling.gain * (decay if state.rounds else 0.5)
        # Clipping minibatch gradients moves the fixed point, so it is loosened as the run settles.
        return Pace(gain, (1 + state.rounds / LOOSENING_ROUNDS) / state.settling.gain**0.5)

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        guard, buffers = state.guard, jax.tree.leaves(clients.buffers)
        probing = state.rounds % math.ceil(STEPS_PER_PROBE / self.steps) == 0
        message = state.point, state.control, state.scale, self._pace(state)
        try:
            reply = clients.exchange(self.client_probe if probing else self.client, *message)
        except NonFiniteReply:
            if guard.exhausted:
                raise
            return _undo(clients, state, guard.rejected()), {"accepted": False}

        observed = {"accepted": True, "step": reply.step, **spread(reply.change, reply.square)}
        if probing:
            guard, accepted = guard.judge(float(reply.loss))
            observed |= {"accepted": accepted, "batch_loss": reply.loss, "curvature": reply.scale.curvature}
            if not accepted:
                clients.discard()
                return _undo(clients, state, guard), observed
            fallback = Average(state.model, buffers, state.rounds)
            state = state._replace(fallback=fallback, scale=_follow(state, reply.scale), guard=guard)
        return _advance(clients, state, reply, buffers), observed


def _advance(clients: Clients, state: State, reply: Reply, buffers: list[Any]) -> State:
    momentum = MOMENTUM * min(state.rounds / MOMENTUM_ROUNDS, state.guard.gain)
    velocity = momentum * state.velocity + reply.change
    move = whiten(momentum * velocity + reply.change, state.point)
    keep = state.rounds / (state.rounds + AVERAGE_POWER + 1)

    # Running statistics belong to the clients' endpoints, so those are what is averaged, and both alike.
    def blend(old: Any, new: Any) -> Any:
        return new if new.dtype.kind in "biu" else np.asarray(keep * old + (1 - keep) * new, new.dtype)

    _put_buffers(clients, list(map(blend, buffers, jax.tree.leaves(clients.buffers))))
    return state._replace(
        model=state.model.map(blend, state.point + reply.change),
        point=state.point + move,
        settling=state.settling.after(move, state.rounds),
        velocity=velocity,
        control=state.control + reply.control_change,
        rounds=state.rounds + 1,
    )


def _undo(clients: Clients, state: State, guard: NoisyGuard) -> State:
    model, buffers, rounds = state.fallback
    _put_buffers(clients, buffers)
    return state._replace(model=model, point=model, velocity=model.zeros(), rounds=rounds, guard=guard)


def _put_buffers(clients: Clients, leaves: list[Any]) -> None:
    clients.buffers = jax.tree.unflatten(jax.tree.structure(clients.buffers), leaves)


def _follow(state: State, measured: Scale) -> Scale:
    old, new = state.scale, Scale(*map(float, measured))
    if old == Scale():
        return new
    curvature, square = (a + RISE * (b - a) for a, b in zip(old, new, strict=True))
    # With normalisation layers a larger step lowers the curvature, so it is followed down only as 1/probes.
    least = old.curvature * (1 - 1 / (state.guard.judged + FALL_ROUNDS))
    return Scale(max(curvature, least), square)
