"""What the analyst must know of the sites' problems before a run."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax

from fedkeel.engines.federation import Recipe, SourceTask
from fedkeel.exchange.reduce import EACH, TOTAL
from fedkeel.vector import Vector


class Size(NamedTuple):
    rows: Annotated[int, TOTAL]
    weight: Annotated[float, TOTAL]


@dataclass(frozen=True)
class AskSize(SourceTask):
    recipe: Recipe

    def disclosure(self) -> Any:
        return self.recipe.disclosure()

    def client(self, source: Any) -> Size:
        part = self.recipe.build(source)
        return Size(0, 0.0) if part is None else Size(part.rows.item(), float(part.sizes.item()))


class Form(NamedTuple):
    shapes: Annotated[list[tuple[tuple[int, ...], str]], EACH]
    about: Annotated[Any, EACH]
    scores: Annotated[list[str], EACH]


@dataclass(frozen=True)
class AskForm(SourceTask):
    """For a model that the sites' own code defines."""

    recipe: Recipe
    names_only = True

    def client(self, source: Any) -> Form:
        part = self.recipe.build(source)
        assert part is not None
        shapes = [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves((part.start, part.buffers))]
        return Form(shapes, self.recipe.about(part), self.recipe.scores(part))


class Start(NamedTuple):
    model: Annotated[Vector, EACH]
    buffers: Annotated[list[Any], EACH]


@dataclass(frozen=True)
class AskStart(SourceTask):
    """The untrained model, as the operator's function builds it."""

    recipe: Recipe
    names_only = True

    def client(self, source: Any) -> Start:
        part = self.recipe.build(source)
        assert part is not None
        return Start(part.start, jax.tree.leaves(part.buffers))
