"""Differentially private training: DP-SGD (Abadi et al., 2016) and DP-FedAvg (McMahan et al., 2018).

Each round releases one noisy sum over a Poisson sample of units. Everything here reads those sums alone, so
no choice of a step or a clip can weaken the guarantee.
"""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import numpy as np

from fedkeel.errors import InputError
from fedkeel.exchange.reduce import TOTAL
from fedkeel.exchange.stable_names import saved_as
from fedkeel.methods.averaging import POWER
from fedkeel.methods.base import SERVER_ONLY, Clients, Method, Observed
from fedkeel.methods.fedavg import FedAvg
from fedkeel.privacy.accounting import Mechanism
from fedkeel.privacy.budget import Charge, Plan
from fedkeel.privacy.sampled import from_grid
from fedkeel.values import check_number
from fedkeel.vector import Scalar, Tree, Vector

COUNT, MOST_COUNT = 0.07, 0.5
"""What a row adds to each of two counts: of the units, and of those clipped. Few clients need more."""
LEAST_CLIP, FIRST_CLIP, MOST_CLIP = 1e-6, 1.0, 1e6
LEAST_CLIP_STEP = 0.1  # in its logarithm, so that it keeps up with a model that is still changing
MOST_RISE = 6  # in a round
MOST_CLIPPED = 0.2
"""The greatest share of the rows that the default clip aims to shorten."""
MOST_FALL = 0.5
"""The clip of rows stays above this share of its peak. If it followed the fitted rows down,
those of a rare outcome would count ever less, and the model would end by denying that outcome."""
MOMENTUM = 0.8
REACH = 5
"""How far the default step lets the model wander, in lengths of its start."""
FARTHER = 0.5
"""That grows to this share of the way that the model has come. Noise alone takes it about one reach."""


@dataclass(frozen=True, kw_only=True)
class PrivateSGD(Method):
    """The method of `fk.run(..., privacy=)`. It chooses each setting that is left out.

    Args:
        step: the factor on the mean clipped gradient. With it, the run is plain DP-SGD, with neither
            momentum nor averaging.
        clip: the greatest length of one unit's gradient.
        sampling_rate: the chance of each unit to be in a round.
    """

    step: float | None = None
    clip: float | None = None
    sampling_rate: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                check_number(name, value)
        if not LEAST_CLIP <= (self.clip or 1) <= MOST_CLIP:
            raise InputError(f"clip must be from {LEAST_CLIP:g} to {MOST_CLIP:g}, not {self.clip}")
        if (self.sampling_rate or 1) > 1:
            raise InputError(f"sampling_rate is a chance, so at most 1; not {self.sampling_rate}")

    def resolve(self, *, size: int, sampled: bool) -> Method:
        raise InputError("PrivateSGD runs only in fk.run with privacy=fk.Privacy(...), or with --epsilon")


class Query(NamedTuple):
    """All that a site is told in a round."""

    model: np.ndarray
    """Flat."""
    clip: float
    charge: Charge
    local_step: Scalar = None
    """Where it follows a schedule."""
    per_unit: float = COUNT
    """What a unit adds to a count."""

    @property
    def length(self) -> float:
        """What the counts leave of a unit's length of 1 for its gradient."""
        return math.sqrt(1 - 2 * self.per_unit**2)


class Noisy(NamedTuple):
    sums: Annotated[np.ndarray, TOTAL]
    """`length` · Σ g / max(‖g‖, clip), and then `per_unit` times the number of units and of those clipped."""


@saved_as("private.State")
class State(NamedTuple):
    model: Vector
    """What the run reports: by default an average of the iterates."""
    iterate: np.ndarray
    optimizer: Tree
    clip: float
    least_clip: float
    start: np.ndarray
    reach: float
    square: float
    """The mean of the noisy sums' squared lengths."""
    batch: float
    """The mean of the noisy counts."""
    plan: str
    """The name under which the sites charge this run, so that a checkpoint continues it."""


@dataclass(frozen=True, kw_only=True)
class PrivateRounds(Method):
    """A method together with the noise and the sampling that its privacy allows."""

    adaptive = True
    rational = False

    method: PrivateSGD | FedAvg = field(metadata=SERVER_ONLY)
    mechanism: Mechanism
    delta: float
    unit: str = "row"

    @property
    def label(self) -> str:
        return self.method.label

    def start(self, clients: Clients, model: Vector) -> State:
        flat, method = model.flat(), self.method
        clip = None if isinstance(method, FedAvg) else method.clip
        optimizer = method.start_server(model) if isinstance(method, FedAvg) else np.zeros_like(flat)
        reach = REACH * max(float(model.norm()), 1)
        return State(
            model,
            flat,
            optimizer,
            float(clip or FIRST_CLIP),
            LEAST_CLIP,
            flat,
            reach,
            0.0,
            0.0,
            secrets.token_hex(16),
        )

    def client(self, site: Any, memory: None, query: Query) -> tuple[Noisy, None]:
        return site.release(query), None

    def round(self, clients: Clients, state: State) -> tuple[State, Observed]:
        method, number, noise = self.method, clients.round, self.mechanism.noise
        query = Query(state.iterate, state.clip, Charge(Plan(state.plan, self.delta, (self.mechanism,))))
        if isinstance(method, FedAvg):
            query = query._replace(local_step=method.scheduled_step(clients))
        if self.unit == "client":  # their number is public; aim for a tenth of it as the count's noise
            batch = divisor = self.mechanism.rate * clients.count
            query = query._replace(per_unit=min(max(10 * noise / batch, COUNT), MOST_COUNT))
        sums = from_grid(clients.exchange(self.client, query).sums)
        total = sums[:-2].astype(state.iterate.dtype, copy=False)
        count, clipped = (sums[-2:] / query.per_unit).tolist()
        if self.unit == "row":
            batch = state.batch + (count - state.batch) / number
            divisor = max(batch, noise / COUNT / math.sqrt(number))  # noise must not bring it near zero
        state = self._stepped(state._replace(batch=batch), total, state.clip / query.length / divisor, number)
        if isinstance(method, FedAvg) or method.clip is None:
            state = self._with_next_clip(state, clipped, noise / query.per_unit, number)
        return state, {"clip": query.clip}

    def _stepped(self, state: State, total: np.ndarray, to_mean: float, number: int) -> State:
        method, like = self.method, state.model.like
        if isinstance(method, FedAvg):
            model, optimizer = method.move_server(state.model, like(total * to_mean), state.optimizer)
            return state._replace(model=model, iterate=model.flat(), optimizer=optimizer)
        if method.step is not None:
            iterate = total * (-method.step * to_mean)
            iterate += state.iterate
            return state._replace(model=like(iterate), iterate=iterate)
        # D / (G √T) is the step of SGD's classical bound. G comes from the sums, and D from the start.
        square = state.square + (float(np.einsum("i,i", total, total)) - state.square) / number
        way = state.iterate - state.start
        state = state._replace(reach=max(state.reach, FARTHER * math.sqrt(np.einsum("i,i", way, way))))
        step = state.reach / math.sqrt(square * self.mechanism.steps)
        velocity = MOMENTUM * state.optimizer + total
        iterate = state.iterate - step * (1 - MOMENTUM) * velocity
        average = state.model.flat()
        average += (POWER + 1) / (number + POWER) * (iterate - average)
        return state._replace(model=like(average), iterate=iterate, optimizer=velocity, square=square)

    def _with_next_clip(self, state: State, clipped: float, count_noise: float, number: int) -> State:
        """It aims to clip σ√d rows (after Amin et al., 2019), or half the clients (Andrew et al., 2021).

        Raising the clip by 1 adds σ√d to the noise's length, and takes up to 1 from each such row's bias.
        """
        aim, least = state.batch / 2, state.least_clip
        if self.unit == "row":
            aim = min(
                self.mechanism.noise * math.sqrt(len(state.iterate)), MOST_CLIPPED * max(state.batch, 0)
            )
            aim *= min(aim / (8 * count_noise), 1)  # where the count is vague, err towards less bias
            least = max(least, MOST_FALL * state.clip)
        surplus = math.asinh((clipped - aim) / max(aim, 2 * count_noise))
        clip = state.clip * min(math.exp(surplus * max(number**-0.5, LEAST_CLIP_STEP)), MOST_RISE)
        return state._replace(clip=min(max(clip, least), MOST_CLIP), least_clip=least)
