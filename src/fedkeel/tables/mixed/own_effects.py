"""Each group's own effects. They are figures of a single site, so they are sent only when asked for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd

from fedkeel.engines.federation import SourceTask
from fedkeel.exchange.reduce import EACH
from fedkeel.privacy.limits import Refusal
from fedkeel.tables.disclosure import Disclosure
from fedkeel.tables.fitting.solve import Solution
from fedkeel.tables.mixed import linear
from fedkeel.tables.mixed.estimates import likelihood_at, unit
from fedkeel.tables.mixed.groups import Groups, batches
from fedkeel.tables.mixed.tasks import AskMixed
from fedkeel.tables.site.evaluate import Rows
from fedkeel.tables.site.groups import group_labels
from fedkeel.tables.site.source import Source

Group = tuple[str, np.ndarray, np.ndarray]
"""Its name, its likeliest u, and the covariance of u about that."""


class OwnEffects(NamedTuple):
    groups: Annotated[list[Group], EACH]


@dataclass(frozen=True)
class AskEffects(SourceTask):
    model: AskMixed

    def disclosure(self, params: np.ndarray) -> Disclosure:
        return replace(self.model.disclosure(params), apart="some")

    def client(self, source: Source, params: np.ndarray) -> OwnEffects:
        recipe = self.model.recipe
        if not recipe.shows(source):
            return OwnEffects([])
        key = self.model.recipe, params.tobytes()
        groups = source.node.cached("effects", key, lambda: self._by_site(source, params), most=1)[
            source.index
        ]
        if len(groups) > 1 and source.node.min_cell > 1:
            raise Refusal("the effects of groups within a hospital may be those of single patients")
        return OwnEffects(groups)

    def _by_site(self, source: Source, params: np.ndarray) -> list[list[Group]]:
        design = self.model.recipe.design
        assert design.random is not None
        used = design.used_rows(source.node)
        found: list[list[Group]] = [[] for _ in used.table.sites]
        for groups in batches(self.model.recipe, source):
            firsts = Rows(used.table, used.positions[groups.firsts])
            each = zip(group_labels(design.random, firsts), *self._modes(groups, params), strict=True)
            for site, group in zip(used.table.site_codes[firsts.positions], each, strict=True):
                found[site].append(group)
        return found

    def _modes(self, groups: Groups, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.model.recipe.design.family.least_squares:
            return linear.effects(groups, self.model.layout, params)
        integral = self.model.integral(groups, params)
        return integral.mode, integral.covariance


def own_effects(solution: Solution) -> pd.DataFrame:
    """A line for each group and effect, as R's `ranef` gives them. It takes one exchange."""
    end, likelihood = solution.end, likelihood_at(solution.end)
    layout, recipe = likelihood.task.layout, likelihood.recipe
    root = layout.mixing @ layout.factor(end.params)
    replies = likelihood.federation.ask(AskEffects(likelihood.task).client, end.params).groups
    scale, spread = recipe.outcome_scale, unit(end)
    lines = [
        (name, *line)
        for groups in replies
        for name, mode, covariance in groups
        for line in zip(
            layout.names,
            scale * root @ mode,
            spread * np.sqrt(np.diag(root @ covariance @ root.T)),
            strict=True,
        )
    ]
    return pd.DataFrame(lines, columns=["group", "term", "estimate", "std_error"])
