"""Which problems can be trained privately, and with what their rows' gradients are clipped."""

from typing import Any

import jax

from fedkeel.problems.clipping import NotPrivate, RowGradients
from fedkeel.problems.divisor import is_even
from fedkeel.problems.jax_clipping import JaxRowGradients
from fedkeel.problems.jax_loss import JaxLoss
from fedkeel.problems.problem import Problem

KEPT_AS = "row gradients"
LEAST_TRIAL_ROWS = 4


def row_gradients(problem: Problem) -> RowGradients:
    """Raises `NotPrivate` where the rows, each taken alone, would not train the model that the user means."""
    check_all_shared(problem)
    if KEPT_AS not in problem.cache:
        check_no_statistics(problem)
        if problem.uneven:
            raise NotPrivate(
                "the loss divides by its rows' class weights or masks, and that would cancel, since private "
                "training takes each row's loss alone. Take a plain mean, as in "
                'F.cross_entropy(output, target, weight, reduction="none").mean()'
            )
        if not is_even(problem.sizes / problem.rows):
            raise NotPrivate("in private training every row counts alike; leave out the clients' weights=")
        problem.cache[KEPT_AS] = _of_torch(problem) if hasattr(problem, "in_torch") else _of_jax(problem)
    return problem.cache[KEPT_AS]


def check_all_shared(problem: Problem) -> None:
    if any(problem.personal):
        raise NotPrivate(
            "personal arrays would learn from a site's rows without noise, and carry one row into the "
            "others' gradients; leave out personal"
        )


def check_no_statistics(problem: Problem) -> None:
    """What a model remembers of its batches is released with it, and has no noise."""
    if (network := getattr(problem, "network", None)) is not None:
        replica = network.fresh()
        for name, layer in replica.module.named_modules():
            if layer in replica.batch_norms:
                raise NotPrivate(
                    f"layer {name} is a {type(layer).__name__}, which mixes the rows of a batch and keeps "
                    "their statistics without noise. Use GroupNorm or LayerNorm in its place; or, where its "
                    "statistics come from public data, keep that layer in .eval()"
                )
        if problem.buffers:
            raise NotPrivate(
                f"training changes the buffer {next(iter(problem.buffers))}, which would be released without "
                "noise. Give InstanceNorm track_running_stats=False, and keep other such layers in .eval()"
            )
    elif jax.tree.leaves(problem.buffers):
        raise NotPrivate(
            "buffers=, such as BatchNorm's statistics, would be released without noise. Use GroupNorm or "
            "LayerNorm in its place, and let the loss read any constants directly"
        )


def _of_torch(problem: Any) -> RowGradients:
    from fedkeel.problems.pytorch.clipping import TorchRowGradients

    if problem.network.stateful:
        raise NotPrivate(
            "the module's forward changes its own attributes, which could carry one row into the next one's "
            "gradient. Return such values in place of storing them"
        )
    objective = problem.in_torch  # A loss that draws, or too few rows, cannot be seen to be a mean.
    if not (objective.separable or objective.noisy or problem.rows.sum() < LEAST_TRIAL_ROWS):
        raise _coupled()
    if isinstance(translated := problem.objective, JaxLoss) and not translated.convolves:
        return JaxRowGradients(translated)  # compiled, a dense network takes half the time
    return TorchRowGradients(objective)


def _of_jax(problem: Problem) -> RowGradients:
    objective = problem.objective
    if not isinstance(objective, JaxLoss):
        raise NotPrivate(
            "rows are trained privately in problems from fk.from_torch or fk.Problem; "
            "for a regression, use fk.fit(..., privacy=)"
        )
    if objective.evaluating().is_coupled(problem):
        raise _coupled()
    return JaxRowGradients(objective)


def _coupled() -> NotPrivate:
    return NotPrivate(
        "the loss is not the mean of each row's own loss, so it has no gradient of one row to clip. Take a "
        'mean over the rows; or in a simulation protect whole clients, with unit="client"'
    )
