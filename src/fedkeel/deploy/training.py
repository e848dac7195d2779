"""The recipe for a site that was started with a model of its own."""

from dataclasses import dataclass
from typing import Any

from fedkeel.driver.own_models import site_held_out
from fedkeel.engines.federation import Recipe
from fedkeel.privacy.limits import Declined
from fedkeel.problems.problem import Problem


@dataclass(frozen=True)
class OwnModel(Recipe):
    """It has no fields: the analyst cannot choose or change what a site trains."""

    def build(self, source: Any) -> Problem:
        if not isinstance(source, Problem):
            raise Declined("it holds a table; to train, it must join with --train MODULE:FUNCTION")
        source.count_every_row()
        return source

    def about(self, problem: Problem) -> dict[str, Any]:
        """Sites that differ in any of this train different models."""
        return {"arrays": problem.array_names, "frozen": problem.frozen(), "personal": problem.personal}

    def scores(self, problem: Problem) -> list[str]:
        held_out = site_held_out(problem)
        return held_out.columns if held_out else []
