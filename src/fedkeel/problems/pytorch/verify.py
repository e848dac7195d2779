"""A quicker way to run a module is used only once it has given PyTorch's own numbers on the trial rows.

Whatever goes wrong in trying one, PyTorch can still run the module, so no error is passed on.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from fedkeel.problems.jax_loss import RUN_ONCE, JaxLoss
from fedkeel.problems.jax_state import ANY_KEY
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.layout import UsualConvolutions, channels_last, kernels
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.pytorch.translate import KeyedMasks, Translated, TranslatedLoss, TranslatedStep
from fedkeel.vector import Batch, Vector

ROUNDING = 1e-6  # between two runs of the same kernels
KINKS = 0.05  # rounding puts some of a deep network's units on the other side of a ReLU
STATISTICS_LEEWAY = 10  # the variance of a few trial rows magnifies rounding


class Reference(NamedTuple):
    """PyTorch's own objective, and where and how closely a translation must agree with it."""

    own: TorchLoss
    x: Vector
    batch: Batch
    tolerance: float

    def gradient(self) -> Vector:
        return self.own.gradient(self.x, self.batch, None)


def verified_loss(trial: Reference) -> JaxLoss | None:
    """The loss for the compiled engine, which pads batches and has no evaluation mode."""
    own, x, batch, tolerance = trial
    shares = np.full(data.count_rows(batch), 1 / data.count_rows(batch), x.leaves[0].dtype)
    try:
        with jax.enable_x64(x.double):
            objective = TranslatedLoss.checked(Translated(own.network), x, batch)
            loss, gradient = jax.device_get(_for_a_check(objective.loss_and_gradient)(x, batch, shares))
    except Exception:
        return None
    in_training, true_gradient = own.loss_and_gradient(x, batch, None)
    same_loss = np.allclose(loss, [in_training, own.loss(x, batch, None)], rtol=tolerance)
    return objective if same_loss and _agree(gradient, true_gradient, tolerance) else None


def same_on_own_stream(trial: Reference) -> bool:
    with trial.own.network.own_random_state():
        before = torch.get_rng_state()
        gradient = trial._replace(own=replace(trial.own, isolated=True)).gradient()
        untouched = before.equal(torch.get_rng_state())
    return untouched and _agree(gradient, trial.gradient(), ROUNDING)


def verified_kernels(trial: Reference) -> list[int]:
    """Those that may have their channels last: none, if the module calls `view` or assumes strides."""
    own, x, batch, tolerance = trial
    replica = own.network.replica()

    def computed() -> tuple[float, list[np.ndarray]]:
        with own.running(own.key, quick_masks=True), torch.enable_grad():
            value = replica.load(x, own.buffers).loss(own.network.tensors(batch))
            return value.item(), list(map(data.as_array, replica.gradients(value)))

    if not (places := kernels(replica)):
        return []
    try:
        with UsualConvolutions():
            usual = computed()
        with channels_last(replica, places):
            quick = computed()
    except Exception:
        return []
    same = math.isclose(quick[0], usual[0], rel_tol=tolerance) and _agree(quick[1], usual[1], KINKS)
    return places if same else []


class VerifiedSteps:
    """A module's local step in JAX, tried at each batch size when first needed. Without a trial, never."""

    def __init__(self, trial: Reference | None) -> None:
        self.trial = trial
        self._steps: dict[int, TranslatedStep | None] = {}
        self._first_gradient: Vector | None = None

    def get(self, batch_size: int) -> TranslatedStep | None:
        if (trial := self.trial) is None:
            return None
        if batch_size not in self._steps:
            self._first_gradient = self._first_gradient or trial.gradient()
            self._steps[batch_size] = _verified_step(trial, batch_size)
        return self._steps[batch_size]

    def recheck(self) -> None:
        """Give up for good on a loss that has changed, as one does whose penalty a callback anneals."""
        trial, in_use = self.trial, any(self._steps.values())
        if trial and in_use and not _agree(trial.gradient(), self._first_gradient, trial.tolerance):
            self.trial = None


def _verified_step(trial: Reference, batch_size: int) -> TranslatedStep | None:
    """Its gradient and new buffers are compared on every trial row, with the same masks on both sides."""
    own, x, rows, tolerance = trial
    count, step = data.count_rows(rows), TranslatedStep(Translated(own.network), buffers=own.buffers)
    batches = [data.take(rows, (at + np.arange(batch_size)) % count) for at in range(0, count, batch_size)]
    train = _for_a_check(step.train)

    def agrees(batch: Batch) -> bool:
        gradient, buffers = jax.device_get(train(x, batch, None))
        with KeyedMasks(ANY_KEY):
            true_gradient, true_buffers = own.train(x, batch, None)
        ours, true = [gradient, *jax.tree.leaves(buffers)], [true_gradient, *jax.tree.leaves(true_buffers)]
        return all(_agree(a, b, STATISTICS_LEEWAY * tolerance) for a, b in zip(ours, true, strict=True))

    try:
        with jax.enable_x64(x.double):
            form = JaxLoss.checked(lambda params, batch: step.mean(Vector.of(params), batch), x, batches[0])
            return TranslatedStep(step.function, form.convolves) if all(map(agrees, batches)) else None
    except Exception:
        return None


def _for_a_check(function: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU would otherwise round its products to TF32, and no translation would pass."""
    return jax.default_matmul_precision("highest")(jax.jit(function, compiler_options=RUN_ONCE))


def _agree(ours: Any, true: Any, tolerance: float) -> bool:
    ours, true = (Vector.of(value).map(lambda leaf: np.asarray(leaf, float)) for value in (ours, true))
    return bool((ours - true).norm() <= tolerance * true.norm())
