"""Putting two nested models, of which one or both are mixed, on the same footing."""

from dataclasses import replace

from fedkeel.errors import InputError
from fedkeel.tables.fitting.model import Model
from fedkeel.tables.mixed.likelihood import MixedLikelihood


def check_nested(smaller: Model, larger: Model) -> None:
    small, large = smaller.design.random, larger.design.random
    if small is not None and not (
        large is not None
        and small.columns == large.columns
        and all(any(set(block) <= set(other) for other in large.blocks) for block in small.blocks)
    ):
        raise InputError(
            f"the random effects of {smaller.design.study.formula} are not among those of "
            f"{larger.design.study.formula}, so neither model can be tested against the other"
        )


def comparable(model: Model, other: Model) -> Model:
    """Under a likelihood that may be compared with the other's: not restricted, and approximated alike."""
    own = model.likelihood
    if not isinstance(own, MixedLikelihood):
        return model
    if model.design.family.least_squares:
        return replace(model, likelihood=replace(own, restricted=False))
    if other.recipe.variances > 1 and own.task.points > 1:
        return replace(model, likelihood=replace(own, points=1))
    return model
