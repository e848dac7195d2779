"""Stability over the step η and the number of local steps K."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fedkeel.analysis.curvature import Curvature, numerics
from fedkeel.analysis.derivative import Derivative, NoDerivative
from fedkeel.analysis.frozen import EagerRound
from fedkeel.analysis.guarantee import global_bounds, why_not_covered
from fedkeel.analysis.minimiser import Point, locate
from fedkeel.analysis.spectrum import Spectrum, spectrum
from fedkeel.analysis.stability import LARGE_TOLERANCE, with_fixed_step
from fedkeel.driver.run import checked_method
from fedkeel.errors import InputError
from fedkeel.methods.base import Method
from fedkeel.methods.scaffold import Scaffold
from fedkeel.problems.problem import Problem
from fedkeel.values import check_count, check_number, fields

if TYPE_CHECKING:
    import pandas as pd

LOCAL_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
STEPS_TIMES_L = 2.0 ** np.arange(-7, 2.1, 0.5) * 0.999  # just short of ηL = 2, where the answer is a tie
TOLERANCE = 1e-4


class Choice(NamedTuple):
    step: float
    local_steps: int
    radius: float
    rounds_per_tenfold: float
    cost: float
    """Of a tenfold gain, in full gradients of one client."""


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class StabilityMap:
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

    def best(self, exchange_cost: float = 100) -> Choice | None:
        """The stable pair with the cheapest tenfold gain, if an exchange costs this many local gradients.

        The gain is towards the method's own fixed point, which for FedAvg is not the minimiser.
        """
        check_number("exchange_cost", exchange_cost, zero=True)
        per_round = self.exchanges * exchange_cost + self.local_steps + self.extra_gradients
        costs = np.maximum(self.rounds_per_tenfold, 1) * per_round[:, None]
        k, s = cell = np.unravel_index(costs.argmin(), costs.shape)
        if not np.isfinite(costs[cell]):
            return None
        radius, rounds, cost = (float(v[cell]) for v in (self.radius, self.rounds_per_tenfold, costs))
        return Choice(float(self.steps[s]), int(self.local_steps[k]), radius, rounds, cost)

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
    problem: Problem, method: Method | None = None, steps: Any = None, local_steps: Any = None, at: Any = None
) -> StabilityMap:
    """The radius for each pair of a step and a number of local steps.

    Args:
        method: its other settings are kept. By default SCAFFOLD with lagged controls.
        steps: by default from 1/(128 L) to 4/L.
        local_steps: by default 1, 2, 4, … 128.
        at: as in `fk.stability`.
    """
    method = checked_method(problem, method or Scaffold(step=1, controls="lagged"))
    if not has_grid(method):
        raise InputError(
            f"a map needs a method with a fixed step and local_steps, which {method.label} is not"
        )
    return map_at(locate(problem, at), with_fixed_step(method), steps, local_steps)


def has_grid(method: Method) -> bool:
    return not method.adaptive and {"step", "local_steps"} <= {field.name for field in fields(method)}


def _with_pair(method: Method, step: float, local_steps: int) -> Method:
    changes: dict[str, Any] = {"local_epochs": None} if getattr(method, "local_epochs", None) else {}
    # The radius is for exact gradients anyway, and with those a new K compiles nothing.
    changes |= {"batch_size": None} if getattr(method, "batch_size", None) else {}
    return dataclasses.replace(method, step=float(step), local_steps=int(local_steps), **changes)  # type: ignore[type-var]


def spectra(curvature: Curvature, method: Method, tolerance: float) -> Callable[[float, int], Spectrum]:
    """The method's spectrum as a function of (step, local_steps)."""
    try:
        with numerics():
            first = Derivative(curvature, _with_pair(method, 0.3 / (curvature.smoothness or 1), 3), many=True)
    except NoDerivative as error:
        raise InputError(f"{type(method).__name__} {error}, so it has no radius to map") from None

    def at(step: float, local_steps: int) -> Spectrum:
        with numerics():
            derivative = first.of(_with_pair(method, step, local_steps))
            return spectrum(
                derivative, curvature, LARGE_TOLERANCE if curvature.hessians is None else tolerance
            )

    return at


def map_at(point: Point, method: Method, steps: Any, local_steps: Any) -> StabilityMap:
    """`stability_map`, where the curvature has been measured."""
    curvature = point.curvature
    if curvature.hessians is None and (steps is None or local_steps is None):
        raise InputError(
            "on a model this large each pair costs a whole verdict: list the steps and local_steps to try"
        )
    steps = STEPS_TIMES_L / (curvature.smoothness or 1) if steps is None else steps
    steps = _axis("steps", steps, check_number).astype(float)
    local_steps = _axis("local_steps", LOCAL_STEPS if local_steps is None else local_steps, check_count)
    at = spectra(curvature, method, TOLERANCE)
    cells = [[at(step, count) for step in steps] for count in local_steps]

    def table(value: Callable[[Spectrum], Any]) -> np.ndarray:
        return np.array([[value(cell) for cell in line] for line in cells])

    plain = _with_pair(method, 1, 1)
    bounds = None if why_not_covered(method) else global_bounds(curvature)
    bounds = bounds if bounds and bounds.convex and point.has_minimiser() else None
    exchanges, gradients = EagerRound(curvature).bill(_with_pair(method, 1 / (curvature.smoothness or 1), 1))
    return StabilityMap(
        method=plain.label.replace("step=1, local_steps=1", "").replace("(, ", "("),
        steps=steps,
        local_steps=local_steps,
        radius=table(lambda cell: cell.radius),
        stable=table(lambda cell: cell.cause is None),
        rounds_per_tenfold=table(lambda cell: cell.rounds_per_tenfold),
        guaranteed=np.array([[bool(bounds and bounds.allow(s, k)) for s in steps] for k in local_steps]),
        guaranteed_steps=None if bounds is None else np.array(list(map(bounds.largest_step, local_steps))),
        exchanges=exchanges,
        extra_gradients=gradients - 1,
    )


def _axis(name: str, values: Any, check: Callable[[str, Any], None]) -> np.ndarray:
    listed = np.ravel(np.array(values, object)).tolist()
    if not listed:
        raise InputError(f"{name} is empty; list at least one")
    for value in listed:
        check(f"each of {name}", value)
    return np.array(sorted(set(listed)))
