"""What a site's operator decides when joining, and the node that follows from it."""

from __future__ import annotations

import importlib
import json
import sys
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedkeel.errors import InputError
from fedkeel.privacy.accounting import Privacy
from fedkeel.privacy.budget import TOTAL_DELTA, Balance, Budget
from fedkeel.privacy.limits import Limits

if TYPE_CHECKING:
    from fedkeel.deploy.site.node import Node

RELEASED = "released"
"""The folder in which a table's guard remembers."""
UNSTATED_EPSILON = 10.0
"""Private requests pass no guard, so a table allows no more than this of them unless its operator says."""


def stated_budget(epsilon: float | None, delta: float | None) -> tuple[float, float] | None:
    if epsilon is None:
        if delta is not None:
            raise InputError("--budget-delta needs --budget")
        return None
    checked = Privacy(epsilon=epsilon, delta=TOTAL_DELTA if delta is None else delta)
    return checked.epsilon, checked.delta


@dataclass(frozen=True, kw_only=True)
class SiteSettings:
    """Plain values, which pass to the site's process as JSON. None comes from the analyst."""

    data: str
    folder: str
    invitation: str = ""
    limits: Limits = field(default_factory=Limits)
    secure: bool | None = None
    """Whether it answers only within secure sums. By default it does once it knows of three sites."""
    roster: str | None = None
    """The fingerprint of the only roster that it accepts."""
    budget: tuple[float, float] | None = None
    """The total ε and δ of a site that answers private requests only."""
    allowed: list[str] | None = None
    """The columns that may be used; None for all."""
    site_column: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    train: str | None = None
    """`module:function`, for a site that trains a model instead of holding a table."""
    load: list[str] = field(default_factory=list)
    """Modules of the operator's choice that define further methods."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> SiteSettings:
        given = json.loads(text)
        return cls(**given | {"limits": Limits(*given["limits"])})

    def node(self, name: str, invited: int = 0) -> Node:
        """`invited` is the number of sites that its invitation names."""
        from fedkeel.deploy.site.data import SiteData
        from fedkeel.deploy.site.membership import Membership
        from fedkeel.deploy.site.node import BUDGET, Node
        from fedkeel.privacy.roster import LEAST_SITES
        from fedkeel.problems.row_gradients import row_gradients

        if self.load:
            sys.path.append(str(Path.cwd()))
        for module in self.load:
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                raise InputError(f"--load {module}: {error}") from None
        if not Path(self.data).exists():
            raise InputError(f"{self.data} does not exist")
        shaping = {key: getattr(self, key) for key in ("allowed", "site_column", "reading", "train")}
        data = SiteData(Path(self.data), lambda: self._sources(name), Path(self.folder), json.dumps(shaping))
        secure = True if self.secure is None and (self.roster or invited >= LEAST_SITES) else self.secure
        membership = Membership(name, data.folder, self.limits.checked(), secure, self.roster)
        stated = None if self.budget is None else Balance(*self.budget)
        if self.train is not None:
            node = Node(data, membership, budget=Budget(data.folder / BUDGET, stated))
            if node.budget.private_only:  # so that its operator hears of a refusal, and no analyst does
                row_gradients(data.sources[name])
            return node
        from fedkeel.tables.guard.guard import TableGuard
        from fedkeel.tables.guard.memory import ReleaseMemory

        guard = partial(TableGuard, ReleaseMemory(data.folder / RELEASED, data.secret))
        return Node(data, membership, guard, Budget(data.folder / BUDGET, stated, UNSTATED_EPSILON))

    def _sources(self, name: str) -> dict[str, Any]:
        if self.train is not None:
            from fedkeel.problems.loading import site_problem

            return {name: site_problem(self.train, Path(self.data))}
        from fedkeel.tables.site.source import open_node
        from fedkeel.tables.study import Study

        sources = open_node(Path(self.data), name, self.site_column, True, self.allowed, **self.reading)
        # Read the table now, so that its operator hears of a fault before any analyst does.
        table = next(iter(sources.values())).node.table(Study())
        if unknown := [column for column in self.allowed or () if not table.has(column)]:
            columns = ",".join(map(str, table.sheet.frame.columns))
            raise InputError(f"--allow names {unknown[0]}, but the columns of {self.data} are {columns}")
        return sources
