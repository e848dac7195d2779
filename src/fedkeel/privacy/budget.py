"""A site's privacy budget, and the record on its own disk of what each request has taken from it."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from fedkeel import storage
from fedkeel.errors import InputError
from fedkeel.privacy.accounting import Mechanism, epsilon_of
from fedkeel.privacy.limits import Refusal

FORMAT = 1
TOTAL_DELTA = 1e-4
ROUNDING = 1e-9
MOST_STEPS, LEAST_NOISE = 1e6, 1e-3  # beyond these the accountant would run for minutes
SPENT = "the privacy that this fit or run was given is spent"


class Plan(NamedTuple):
    """All that one fit or run may release."""

    name: str
    """Random, so that each fit has its own."""
    delta: float
    mechanisms: tuple[Mechanism, ...]

    def epsilon(self, used: list[float]) -> float:
        """What it costs once so many steps of each mechanism are used.

        Unsampled Gaussian sums may be paid for one by one, since they compose however they are chosen
        (Smith and Thakurta, 2022). No such result covers sampled sums, so their plan is paid for whole.
        """
        if any(each.rate < 1 for each in self.mechanisms):
            return epsilon_of(self.mechanisms, self.delta)
        taken = zip(self.mechanisms, used, strict=True)
        return epsilon_of([each._replace(steps=steps) for each, steps in taken], self.delta)


class Charge(NamedTuple):
    """One sum's part of a plan."""

    plan: Plan
    place: int = 0
    """Of its mechanism in the plan."""
    steps: float = 1

    @property
    def mechanism(self) -> Mechanism:
        return self.plan.mechanisms[self.place]

    @property
    def noise(self) -> float:
        return self.mechanism.noise / math.sqrt(self.steps)

    @property
    def sound(self) -> bool:
        """Whether its numbers mean anything. They come from the analyst."""
        mechanisms = self.plan.mechanisms
        return (
            0 < self.plan.delta < 1
            and 0 <= self.place < len(mechanisms) <= 8
            and all(
                LEAST_NOISE < n < math.inf and 0 < s <= MOST_STEPS and 0 < r <= 1 for n, s, r in mechanisms
            )
            and (self.steps == 1 or (self.mechanism.rate == 1 and self.steps > 0))
        )


class Balance(NamedTuple):
    epsilon: float
    delta: float

    def __str__(self) -> str:
        return f"ε = {self.epsilon:.3g} and δ = {self.delta:.3g}"

    def covers(self, epsilon: float, delta: float) -> bool:
        return epsilon <= self.epsilon + ROUNDING and delta <= self.delta * (1 + ROUNDING)


class Budget:
    """The plans' ε and δ add up. Nothing lowers what has been spent.

    Args:
        stated: the operator's total. It is kept in `path`, and then the site answers private requests only.
        otherwise: the total for a site whose operator has never stated one.
    """

    def __init__(self, path: Path, stated: Balance | None = None, otherwise: float = math.inf) -> None:
        self.path = path
        stored = self._read() if path.exists() else {"total": None, "plans": {}}
        self._plans: dict[str, dict[str, Any]] = stored["plans"]
        self._stated = stated or (stored["total"] and Balance(*stored["total"]))
        self.total = self._stated or Balance(otherwise, TOTAL_DELTA if otherwise < math.inf else math.inf)
        if stated:
            self._write(self._plans)

    @property
    def private_only(self) -> bool:
        return self._stated is not None

    @property
    def left(self) -> Balance:
        return self._left(self._plans)

    def _left(self, plans: dict[str, dict[str, Any]]) -> Balance:
        spent = (sum(plan[name] for plan in plans.values()) for name in Balance._fields)
        return Balance(*(max(total - part, 0) for total, part in zip(self.total, spent, strict=True)))

    def spend(self, charge: Charge, dry: bool = False) -> None:
        """Raises `Refusal`, or returns once a `sound` charge is on the disk."""
        plan, terms = charge.plan, json.dumps(charge.plan[1:])
        entry = self._plans.get(plan.name, {"terms": terms, "used": [0] * len(plan.mechanisms)})
        if entry["terms"] != terms:
            raise Refusal("the request changes the terms of a privacy plan that has begun")
        used = [steps + charge.steps * (place == charge.place) for place, steps in enumerate(entry["used"])]
        if used[charge.place] > charge.mechanism.steps * (1 + ROUNDING):
            raise Refusal(SPENT)
        others = {name: each for name, each in self._plans.items() if name != plan.name}
        whole = epsilon_of(plan.mechanisms, plan.delta)
        if not (left := self._left(others)).covers(whole, plan.delta):
            raise Refusal(
                f"its privacy budget has {left} left, and the request needs {Balance(whole, plan.delta)}"
            )
        if not dry:
            entry = {"terms": terms, "used": used, "epsilon": plan.epsilon(used), "delta": plan.delta}
            self._write(others | {plan.name: entry})

    def _write(self, plans: dict[str, dict[str, Any]]) -> None:
        content = {"format": FORMAT, "total": self._stated, "plans": plans}
        storage.write(self.path, json.dumps(content, indent=2).encode(), private=True)
        self._plans = plans

    def _read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format"] == FORMAT:
                return stored
        except (ValueError, KeyError, TypeError):
            pass
        raise InputError(f"{self.path}, the record of the privacy budget, is damaged or of a later version")
