"""A site's reply to `Federation.ask`: one for all its hospitals, which shows no small one apart."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedkeel.deploy.protocol import Ask, bound, fields_reduced_by
from fedkeel.deploy.site.guards import Declined, Limits
from fedkeel.exchange.reduce import EACH, TOTAL, gather
from fedkeel.problems.problem import Problem


def merged_reply(ask: Ask, sources: Mapping[str, Any], limits: Limits) -> Any:
    client = bound(ask.task, ask.client)
    if any(isinstance(source, Problem) for source in sources.values()):
        raise Declined("it joined to train a model, and offers no table")
    limits.check_task(ask.task)
    recipe = getattr(ask.task, "recipe", None)
    check_held_out(recipe, sources, limits)

    def replies() -> Iterator[tuple[Any, int]]:
        others = []
        for source in sources.values():
            reply = client(source, *ask.message)
            if len(sources) > 1 and _has_own_figures(reply, len(sources), recipe):
                _check_apart(recipe, [source], limits)
            else:
                others.append(source)
            yield reply, 1
        if 0 < len(others) < len(sources) and fields_reduced_by(reply, TOTAL):  # by subtraction
            _check_apart(recipe, others, limits)

    return gather(replies())


def _has_own_figures(reply: Any, hospitals: int, recipe: Any) -> bool:
    # A sum of fewer outer products than it has rows can be taken apart again.
    clustered = getattr(reply, "clusters", 0) and hospitals <= max(recipe.size, 2)
    return clustered or not all(isinstance(value, str) for value in fields_reduced_by(reply, EACH))


def check_held_out(recipe: Any, sources: Mapping[str, Any], limits: Limits) -> None:
    """Sums without some hospitals show the others apart, and by subtraction those too."""
    held_out = set(getattr(recipe, "held_out", ())) & sources.keys()
    if 0 < len(held_out) < len(sources):
        for side in (held_out, sources.keys() - held_out):
            _check_apart(recipe, [sources[name] for name in side], limits)


def _check_apart(recipe: Any, sources: list[Any], limits: Limits) -> None:
    if recipe is None:
        raise Declined("it shows its hospitals apart only within a model of its table")
    limits.check_apart(sum(len(recipe.design.arrays(source).y) for source in sources), recipe.size)
