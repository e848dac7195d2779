"""The analyst's side of one private request: its plan, and the noise that a simulation adds for the sites."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedkeel.engines.federation import Federation
from fedkeel.errors import InputError
from fedkeel.exchange.task import ClientFunction
from fedkeel.privacy.accounting import Privacy, single_sum
from fedkeel.privacy.budget import Charge, Plan
from fedkeel.privacy.noise import Bounded
from fedkeel.privacy.roster import LEAST_SITES
from fedkeel.tables.private.bounds import Bounds
from fedkeel.tables.private.rows import not_covered
from fedkeel.tables.study import Study


def spending_for(
    federation: Federation, study: Study, privacy: Privacy | None, bounds: Any, others: Mapping[str, Any]
) -> "Spending | None":
    """None for a request that is not private. Of its `others` options, only a seed is covered."""
    if privacy is None:
        if bounds:
            raise InputError("bounds are for a private request: add privacy=fk.Privacy(…), or --epsilon")
        return None
    if names := [*not_covered(study), *(name for name, value in others.items() if value and name != "seed")]:
        flag = f"--{names[0].replace('_', '-')}"
        raise InputError(f"the privacy accounting does not cover {names[0]} ({flag}); leave it out")
    return Spending(federation, privacy, others.get("seed") or 0)


class Spending:
    """The whole of `privacy` is one Gaussian sum, of which each exchange takes a share."""

    def __init__(self, federation: Federation, privacy: Privacy, seed: int) -> None:
        if not isinstance(privacy, Privacy):
            raise InputError("privacy is a value such as fk.Privacy(epsilon=1, delta=1e-6)")
        if privacy.unit != "row":
            raise InputError("the unit of a table's privacy is the row; only training can protect a client")
        self.federation, self.seed, self.rng = federation, seed, np.random.default_rng(seed)
        self.plan, self.used = Plan(secrets.token_hex(8), privacy.delta, (single_sum(privacy),)), 0.0
        self.privacy = privacy
        # Otherwise the sites that have enough would pay for a request that the others refuse.
        for site, left in federation.budgets().items():
            if not left.covers(privacy.epsilon, privacy.delta):
                raise InputError(f"the privacy budget of {site} has only {left} left. Nothing was spent")

    def charge(self, share: float) -> Charge:
        return Charge(self.plan, steps=share)

    def ask(self, client: ClientFunction, charge: Charge, *message: Any) -> tuple[np.ndarray, float]:
        """The noisy sums, and the standard deviation of their noise."""
        total: Bounded = self.federation.ask(client, *message)
        self.used += charge.steps
        if self.federation.engine is not None:
            return total.sums, float(np.sqrt(total.variance))
        sites = len(self.federation.names)  # too few for a secure sum would each add all of it
        noise = charge.noise * np.sqrt(1 if sites >= LEAST_SITES else sites)
        return total.sums + self.rng.normal(0, noise, total.sums.shape), noise

    @property
    def epsilon(self) -> float:
        """Spent so far."""
        return self.privacy.epsilon if np.isclose(self.used, 1) else self.plan.epsilon([self.used])

    def statement(self, bounds: Bounds) -> dict[str, Any]:
        public = ["the request", "the names of the sites and columns", *map(str, bounds.columns)]
        return {
            "epsilon": self.epsilon,
            "delta": self.privacy.delta,
            "unit": "row",
            "public": public,
            "simulated": self.federation.engine is None,
            "budget_left": {site: left.epsilon for site, left in self.federation.budgets().items()},
        }

    def sentences(self, statement: dict[str, Any]) -> list[str]:
        sentences = [
            f"Differentially private with ε = {statement['epsilon']:.3g} and δ = {statement['delta']:g} for "
            "each row. A patient with several rows is protected less.",
            f"Taken as public: {'; '.join(statement['public'])}. A value outside its range counts as the "
            "nearer end, and one outside its levels as missing.",
        ]
        if statement["simulated"]:
            sentences.append(
                f"This is a simulation, whose noise follows from the seed {self.seed} and so protects nobody."
            )
        elif (least := min(statement["budget_left"].values())) < np.inf:
            sentences.append(f"The site with the least privacy budget has ε = {least:.3g} left.")
        return sentences
