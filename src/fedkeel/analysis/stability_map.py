"""Stability over the step η and the number of local steps K."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedkeel.analysis.curvature import numerics
from fedkeel.analysis.derivative import Derivative, NoDerivative
from fedkeel.analysis.finding import Finding
from fedkeel.analysis.frozen import EagerRound
from fedkeel.analysis.growth import WORK, GrowthMeter
from fedkeel.analysis.guarantee import why_not_covered
from fedkeel.analysis.local import LARGE_TOLERANCE, out_of_reach
from fedkeel.analysis.minimiser import Subject
from fedkeel.analysis.spectrum import rounds_per_tenfold, spectrum
from fedkeel.display import Displayed
from fedkeel.driver.run import planned
from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.methods.scaffold import Scaffold
from fedkeel.problems.problem import Problem
from fedkeel.values import check_count, check_number

if TYPE_CHECKING:
    import pandas as pd

LOCAL_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
STEPS_TIMES_L = 2.0 ** np.arange(-7, 2.1, 0.5) * 0.999  # just short of ηL = 2, where the answer is a tie
TOLERANCE, RANDOM_TOLERANCE = 1e-4, 0.03
CELL_WORK = WORK / 30
MOST_CHECKED = 24


class Cell(NamedTuple):
    radius: float
    stable: bool
    """Whether no mode grows by a fault of the method."""
    rounds_per_tenfold: float
    quiet: bool
    """Whether none grows at all."""


class Choice(NamedTuple):
    step: float
    local_steps: int
    radius: float
    rounds_per_tenfold: float
    cost: float
    """Of a tenfold gain, in full gradients of one client."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class StabilityMap(Displayed):
    """Arrays have a row for each of `local_steps` and a column for each of `steps`."""

    method: str
    steps: np.ndarray
    local_steps: np.ndarray
    radius: np.ndarray
    stable: np.ndarray
    """Local, like a verdict's, with the curvature held at that model."""
    rounds_per_tenfold: np.ndarray
    guaranteed: np.ndarray
    guaranteed_steps: np.ndarray | None
    """For each K the largest step that Proposition 1 covers, if it applies."""
    exchanges: int
    """In one round."""
    extra_gradients: float
    """Those that a client takes in a round besides its local steps."""
    checked: Callable[[float, int], float | None]
    """The rate in the whole verdict on a step and a K; None unless that is "stable", from the start too."""

    def best(self, exchange_cost: float = 100) -> Choice | None:
        """The stable pair with the cheapest tenfold gain, if an exchange costs this many local gradients.

        The pair has passed a verdict of its own. The gain is towards the method's own fixed point, which
        for FedAvg is not the minimiser.
        """
        check_number("exchange_cost", exchange_cost, zero=True)
        per_round = self.exchanges * exchange_cost + self.local_steps + self.extra_gradients
        costs = np.maximum(self.rounds_per_tenfold, 1) * per_round[:, None]
        for place in costs.argsort(axis=None, kind="stable")[:MOST_CHECKED]:
            k, s = cell = np.unravel_index(place, costs.shape)
            pair = float(self.steps[s]), int(self.local_steps[k])
            if np.isfinite(costs[cell]) and (rate := self.checked(*pair)) is not None:
                rounds = rounds_per_tenfold(rate)
                radius = max(rate, float(self.radius[cell] >= 1))  # a flat direction is marginal
                return Choice(*pair, radius, rounds, float(max(rounds, 1) * per_round[k]))
        return None

    def frame(self) -> pd.DataFrame:
        """One row for each pair."""
        import pandas as pd

        steps, local_steps = np.meshgrid(self.steps, self.local_steps)
        columns = {"step": steps, "local_steps": local_steps}
        columns |= {
            name: getattr(self, name) for name in ("radius", "stable", "guaranteed", "rounds_per_tenfold")
        }
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()})

    def __repr__(self) -> str:
        counts = f"{self.stable.sum()} of {self.stable.size} pairs stable, {self.guaranteed.sum()} guaranteed"
        return f"<StabilityMap of {self.method}: {counts}>"


def stability_map(
    problem: Problem,
    method: Method | None = None,
    steps: Any = None,
    local_steps: Any = None,
    at: Any = None,
    *,
    clients_per_round: int | None = None,
    dropout: float = 0,
    by_site: bool = False,
) -> StabilityMap:
    """The radius for each pair of a step and a number of local steps.

    Args:
        method: its other settings, such as `batch_size`, are kept. By default SCAFFOLD with lagged controls.
        steps: by default from 1/(128 L) to 4/L.
        local_steps: by default 1, 2, 4, … 128; for random rounds, up to 32.
        at, clients_per_round, dropout, by_site: as in `fk.stability`.
    """
    plan = planned(problem, method or Scaffold(step=1, controls="lagged"), clients_per_round, dropout)
    if not has_grid(plan.method):
        raise InputError(
            f"a map needs a method with a fixed step and local_steps, which {plan.method.label} is not"
        )
    return map_of(Finding(Subject(problem, at, by_site=by_site), plan), steps, local_steps)


def has_grid(method: Method) -> bool:
    return not method.adaptive and all(map(method.setting_name, ("step", "local_steps")))


def cells(finding: Finding, tolerance: float) -> Callable[[float, int], Cell]:
    """What is found near the model, as a function of (step, local_steps)."""
    curvature, plan = finding.curvature, finding.plan
    if curvature.pooled_only:
        raise InputError(
            "totals would take thousands of exchanges to map; ask for the sites' Hessians by_site"
        )

    def with_pair(step: float, local_steps: int) -> Method:
        return finding.judged.with_local_work(step=float(step), local_steps=int(local_steps))

    with numerics():
        try:
            if obstacle := out_of_reach(curvature, plan, random=True):
                raise NoDerivative(obstacle)
            gentle = with_pair(0.3 / (curvature.smoothness or 1), 4)
            first = Derivative(curvature, gentle, many=not (plan.sampled or plan.batched))
        except NoDerivative as error:
            raise InputError(f"{type(plan.method).__name__} {error}, so it has no radius to map") from None
        random = plan.sampled or plan.batched or first.random
        meter = GrowthMeter(first, curvature, plan, CELL_WORK) if random else None

    def at(step: float, local_steps: int) -> Cell:
        method = with_pair(step, local_steps)
        with numerics():
            if meter is not None:
                rate, uncertainty, _ = meter(method, RANDOM_TOLERANCE)
                stable = rate < 1 + min(uncertainty, TOLERANCE)
                radius = max(rate, curvature.flat_directions > 0)
                return Cell(radius, stable, rounds_per_tenfold(rate), stable)
            modes = spectrum(
                first.of(method), curvature, LARGE_TOLERANCE if curvature.hessians is None else tolerance
            )
        return Cell(modes.radius, modes.cause != "method", modes.rounds_per_tenfold, modes.cause is None)

    return at


def map_of(finding: Finding, steps: Any, local_steps: Any) -> StabilityMap:
    """`stability_map`, where the curvature has been measured."""
    curvature, method, plan = finding.curvature, finding.judged, finding.plan
    if curvature.hessians is None and (steps is None or local_steps is None):
        raise InputError(
            "on a model this large each pair costs a whole verdict: list the steps and local_steps to try"
        )
    unit = 1 / (curvature.smoothness or 1)
    random = plan.sampled or plan.batched  # a pair then costs a hundred rounds, so the grid is coarser
    if steps is None:
        steps = [float(f"{step:.4g}") for step in STEPS_TIMES_L[:: 1 + random] * unit]
    steps = _axis("steps", steps, check_number).astype(float)
    usual = LOCAL_STEPS[:6] if random else LOCAL_STEPS
    local_steps = _axis("local_steps", usual if local_steps is None else local_steps, check_count)
    at = cells(finding, TOLERANCE)
    found = np.array([[at(step, count) for step in steps] for count in local_steps])
    radius, _, rounds, quiet = np.moveaxis(found, -1, 0)

    @functools.cache
    def checked(step: float, count: int) -> float | None:
        other = finding.with_local_work(step=step, local_steps=count)
        return other.rate if other.stable else None

    bounds = None if why_not_covered(method) or plan.sampled else finding.bounds
    bounds = bounds if bounds and bounds.convex and finding.point.has_minimiser() else None
    exchanges, gradients = EagerRound(curvature).cost(method.with_local_work(step=unit, local_steps=1))
    label = method.with_local_work(step=1, local_steps=1).label
    return StabilityMap(
        method=label.replace("step=1, local_steps=1", "").replace("(, ", "("),
        steps=steps,
        local_steps=local_steps,
        radius=radius,
        stable=quiet > 0,
        rounds_per_tenfold=rounds,
        guaranteed=np.array([[bool(bounds and bounds.allow(s, k)) for s in steps] for k in local_steps]),
        guaranteed_steps=None if bounds is None else np.array(list(map(bounds.largest_step, local_steps))),
        exchanges=exchanges,
        extra_gradients=max(gradients - 1, 0),
        checked=checked,
    )


def _axis(name: str, values: Any, check: Callable[[str, Any], None]) -> np.ndarray:
    listed = np.ravel(np.array(values, object)).tolist()
    if not listed:
        raise InputError(f"{name} is empty; list at least one")
    for value in listed:
        check(f"each of {name}", value)
    return np.array(sorted(set(listed)))
