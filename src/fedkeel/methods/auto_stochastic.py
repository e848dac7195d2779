"""Auto for minibatch gradients or sampled clients, where the loss may not be convex.

docs/auto-networks.md states the method. A round is one exchange:

1. Clients take SCAFFOLD steps with path controls, at a step that follows the curvature: those of Adam in a
   deep model, and otherwise clipped gradient steps. About once in 40 steps they first probe that
   curvature, and their loss.
2. Until the run has gained clearly, they also compare the last round's model with the start.
3. If the loss has risen by more than its noise, the round is undone and the steps are halved.
4. The server adds Nesterov momentum, and whitens the update of each weight matrix.
5. The model that it reports is a running average of the clients' mean endpoints.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import numpy as np

from fedkeel.errors import NonFiniteReply
from fedkeel.exchange.reduce import MEAN, SUM
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods import adam_step, curvature_step
from fedkeel.methods.averaging import Average
from fedkeel.methods.base import Clients, Method, Observed
from fedkeel.methods.curvature_step import Pace, Scale
from fedkeel.methods.local import spread
from fedkeel.methods.noisy_guard import NoisyGuard
from fedkeel.methods.settling import Settling
from fedkeel.methods.site import Site
from fedkeel.methods.warm_start import Losses, Probation, compare, received
from fedkeel.methods.whitening import whiten
from fedkeel.vector import Array, Scalar, Vector

LOCAL_STEPS = 40
STEPS_PER_PROBE = 40  # a probe takes three batches at most, which adds 7.5% to the local work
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
    share: Annotated[Scalar, SUM]
    loss: Annotated[Scalar, MEAN] = None
    scale: Annotated[Scale | None, MEAN] = None
    losses: Annotated[Losses | None, MEAN] = None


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
    probation: Probation | None = None
    share: float = 1.0  # the weight of the last round's clients


@dataclass(frozen=True, kw_only=True)
class StochasticAuto(Method):
    """What `fk.Auto` runs when it is given a `batch_size`, or when clients are sampled."""

    batch_size: int | None = None
    local_steps: int | None = None

    adaptive: ClassVar[bool] = True
    rational: ClassVar[bool] = False
    updates: ClassVar = ("change", "control_change")
    rough_update: ClassVar = "control_change"
    vectors_down: ClassVar[int] = 2

    def client(self, site: Site, own: ClientMemory, *message: Any) -> tuple[Reply, ClientMemory]:
        return self._train(site, own, *message, probing=False)

    def client_probe(self, site: Site, own: ClientMemory, *message: Any) -> tuple[Reply, ClientMemory]:
        return self._train(site, own, *message, probing=True)

    def _train(
        self,
        site: Site,
        own: ClientMemory,
        x: Vector,
        control: Vector,
        pooled: Scale,
        pace: Pace,
        *check: Any,
        probing: bool,
    ) -> tuple[Reply, ClientMemory]:
        models = check and received(site, x, *check)
        if models:
            site.buffers = models[1][1]  # training goes on from the candidate's running statistics
        adam, loss, scale = adam_step.is_deep(x), None, None
        if probing:
            loss, scale = (adam_step if adam else curvature_step).measure(site, x, self.batch_size)
            own = own._replace(scale=scale)
        terms: dict[str, Any] = {"offset": control - own.control, "mean_gradient": True}
        if adam:
            step = adam_step.step(x, models[0][0] if models else None, own.scale, pooled, pace)
            terms |= adam_step.terms(pace)
        else:
            step, terms["clip"] = curvature_step.step_and_clip(x, own.scale, pooled, pace)
        path = site.descend(x, step, self.steps, batch_size=self.batch_size, **terms)
        change, mean = path.end - x, path.mean_gradient
        assert mean is not None
        losses = compare(site, models, self.batch_size and self.batch_size * self.steps) if models else None
        reply = Reply(change, change.square(), mean - own.control, step, 1.0, loss, scale, losses)
        return reply, own._replace(control=mean)

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        guard, probation, shown = state.guard, state.probation, jax.tree.leaves(clients.buffers)
        average = probation.candidate if probation else Average(state.model, shown, state.rounds)
        probing = state.rounds % math.ceil(STEPS_PER_PROBE / self.steps) == 0
        pace = Pace.after(state.rounds, guard.gain, state.settling.gain, self.batch_size is not None)
        pace = pace._replace(share=state.share, gained=float(probation is None))
        message = state.point, state.control, state.scale, pace
        check = probation.message(state.point) if probation and average.rounds else ()
        try:
            reply = clients.exchange(self.client_probe if probing else self.client, *message, *check)  # 1
        except NonFiniteReply:
            if guard.exhausted:
                raise
            return _undo(clients, state, guard.rejected(), shown), {"accepted": False}

        observed = {"accepted": True, "step": reply.step, **spread(reply.change, reply.square)}
        if probation and check:  # 2
            probation, passed = probation.judge(reply.losses, clients.sampled)
            observed["gain_over_start"] = float(reply.losses.start - reply.losses.candidate)
            state = state._replace(probation=probation, model=average.model if passed else state.model)
            shown = average.buffers if passed else shown
        if probing:  # 3
            guard, accepted = guard.judge(float(reply.loss))
            observed |= {"accepted": accepted, "batch_loss": reply.loss, "curvature": reply.scale.curvature}
            if not accepted:
                clients.discard()
                return _undo(clients, state, guard, shown), observed
            scale = state.scale.following(reply.scale, state.guard.judged)
            state = state._replace(fallback=average, scale=scale, guard=guard)

        momentum = MOMENTUM * min(state.rounds / MOMENTUM_ROUNDS, guard.gain)  # 4
        velocity = momentum * state.velocity + reply.change
        share = float(reply.share) if clients.sampled else 1.0
        move = whiten(momentum * velocity + reply.change, state.point, share)
        average = average.including(state.point + reply.change, jax.tree.leaves(clients.buffers))  # 5
        return _reporting(clients, state, average, shown)._replace(
            point=state.point + move,
            velocity=velocity,
            control=state.control + reply.control_change,
            settling=state.settling.after(move, state.rounds),
            share=share,
        ), observed

    def memory(self, model: Vector) -> ClientMemory:
        zero = np.zeros((), np.promote_types(model.leaves[0].dtype, np.float32))
        return ClientMemory(model.zeros(), Scale(zero, zero))

    def holding_back(self, own: ClientMemory, update: str, unsent: Vector) -> ClientMemory | None:
        return own._replace(control=own.control - unsent) if update == "control_change" else None

    def start(self, clients: Clients, model: Vector) -> State:
        zero, first = model.zeros(), Average(model, jax.tree.leaves(clients.buffers), 0)
        state = State(model, model, zero, zero, 0, first, Scale(), NoisyGuard(), Settling(zero))
        return state._replace(probation=Probation(first, first))

    @property
    def steps(self) -> int:
        return self.local_steps or LOCAL_STEPS

    @property
    def label(self) -> str:
        return super().label.removeprefix("Stochastic")


def _undo(clients: Clients, state: State, guard: NoisyGuard, shown: list[Array]) -> State:
    state, point = _reporting(clients, state, state.fallback, shown), state.fallback.model
    return state._replace(point=point, velocity=point.zeros(), guard=guard)


def _reporting(clients: Clients, state: State, average: Average, shown: list[Array]) -> State:
    """The state that reports this average and its buffers. On probation it keeps its model, with `shown`."""
    buffers = shown if state.probation else average.buffers
    clients.buffers = jax.tree.unflatten(jax.tree.structure(clients.buffers), buffers)
    if state.probation:
        return state._replace(probation=state.probation._replace(candidate=average), rounds=average.rounds)
    return state._replace(model=average.model, rounds=average.rounds)
