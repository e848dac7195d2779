"""The problem behind `fk.from_torch`: one trial batch shows what the module needs."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from fedkeel.errors import InputError
from fedkeel.problems.arrays import digest, form, nudged
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem, named
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.network import Network
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.pytorch.operators import Untranslatable
from fedkeel.problems.pytorch.translate import Translated, TranslatedLoss

TRIAL_ROWS = 12
MOST_TRANSLATED_VALUES = 2_000_000  # beyond this both libraries are bound by the same matrix products


class TorchProblem(Problem):
    def __init__(
        self,
        module: Any,
        loss: Callable[[Any, Any], Any],
        clients: Sequence[Any] | Mapping[Any, Any],
        weights: Sequence[Any] | Mapping[Any, Any] | None,
        device: Any,
        compile: bool,
    ) -> None:
        self.network = Network(module, loss, device)
        names, values = named(clients)
        cautious = TorchLoss(self.network, random=True, separable=False)
        rows = {name: data.checked(name, value) for name, value in zip(names, values, strict=True)}
        super().__init__(cautious, rows, self.network.params(), weights)
        largest = self.rows.argmax()
        spaced = np.linspace(0, self.rows[largest] - 1, min(self.rows[largest], TRIAL_ROWS)).astype(int)
        batch = cautious.take(self.clients[largest], spaced)
        draws, self.buffers = self._try(self.names[largest], batch)
        lazy = any(isinstance(client, data.Lazy) for client in self.clients)
        self.objective = self.in_torch = dataclasses.replace(
            cautious, random=draws or lazy, separable=self._separable(cautious, batch)
        )
        # Clients may differ in the shape of a row, as texts padded at each site do, if the module takes them.
        forms = {
            str(form(client)): i for i, client in enumerate(self.clients) if not isinstance(client, data.Lazy)
        }
        for i in forms.values() if len(forms) > 1 else ():
            self._try(self.names[i], cautious.take(self.clients[i], np.arange(2) % self.rows[i]))
        if compile and len(forms) == 1 and not (draws or lazy or self.buffers) and self.in_torch.separable:
            self.objective = self._translated(batch) or self.in_torch

    def _try(self, name: str, batch: Any) -> tuple[bool, Any]:
        """Whether a training step draws random numbers, and the buffers that it changes, at their start."""
        network = self.network
        replica, tensors = network.replica(), network.tensors(batch)
        before = {key: (value._version, value.clone()) for key, value in replica.module.named_buffers()}
        with network.own_random_state(), torch.enable_grad():
            states = _random_states()
            try:
                loss = replica.loss(tensors)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                raise InputError(f"loss(module(inputs), targets) fails on client {name}: {error}") from error
            draws = network.device.type != "cpu" or states != _random_states()
        if not isinstance(loss, torch.Tensor) or loss.ndim or not loss.requires_grad:
            raise InputError("loss must return one number that depends on the parameters: the batch's mean")
        changed = {
            key: data.as_array(before[key][1])
            for key, value in replica.module.named_buffers()
            if value._version != before[key][0] or not torch.equal(value, before[key][1])
        }
        return draws, changed or None

    def _separable(self, objective: TorchLoss, batch: Any) -> bool:
        rows, x = data.count_rows(batch), nudged(self.start)
        if rows < 4:
            return False
        # Integer targets below zero are ignored by PyTorch's losses, whose mean is then over the other rows.
        targets = [jax.tree.leaves(c[1]) for c in [batch, *self.clients] if not isinstance(c, data.Lazy)]
        if any(v.dtype.kind == "i" and v.min() < 0 for leaves in targets for v in map(data.as_array, leaves)):
            return False
        objective = objective.given(self.buffers, 0)
        whole = objective.loss(x, batch, None)
        splits = [np.array_split(np.arange(rows), count) for count in (2, rows // 2)]
        means = [sum(objective.loss(x, data.take(batch, p), None) * len(p) for p in s) / rows for s in splits]
        return bool(np.allclose(means, whole, rtol=self._tolerance, atol=0))

    @property
    def _tolerance(self) -> float:
        return 1e-11 if self.double else 2e-5

    def _translated(self, batch: Any) -> Objective | None:
        """The same loss for the compiled engine, if it gives PyTorch's own value and gradient."""
        module = self.network.module
        if sum(value.numel() for value in module.state_dict().values()) > MOST_TRANSLATED_VALUES:
            return None
        x = nudged(self.start)
        shares = np.full(data.count_rows(batch), 1 / data.count_rows(batch), x.leaves[0].dtype)
        try:
            with jax.enable_x64(self.double):
                objective = TranslatedLoss.checked(Translated(self.network), x, batch)
                loss, gradient = jax.device_get(objective.loss_and_gradient(x, batch, shares))
        except (Untranslatable, TypeError, ValueError, RuntimeError, KeyError, IndexError):
            return None
        true_loss, true_gradient = self.in_torch.loss_and_gradient(x, batch, None)
        same_gradient = (gradient - true_gradient).norm() <= self._tolerance * true_gradient.norm()
        if not (same_gradient and np.isclose(loss, true_loss, rtol=self._tolerance)):
            return None
        self._check_classes(batch)
        return objective

    def _check_classes(self, batch: Any) -> None:
        """Have PyTorch check the largest whole-number target, since JAX would not."""
        largest = jax.tree.map(lambda *columns: max(v.max() for v in columns), *(c[1] for c in self.clients))
        targets = jax.tree.map(
            lambda v, top: np.full_like(v, top) if v.dtype.kind == "i" else v, batch[1], largest
        )
        try:
            self.in_torch.loss(self.start, (batch[0], targets), None)
        except IndexError as error:
            raise InputError(f"a client has a class for which the module has no output: {error}") from None

    def trained(self, params: Any, buffers: Any) -> torch.nn.Module:
        return self.network.trained(self.model(params), buffers)

    def fingerprint(self) -> str:
        """A lazy dataset is known by its length and its first item, since reading it all may take hours."""
        lazy = [self.in_torch.take(c, np.arange(1)) for c in self.clients if isinstance(c, data.Lazy)]
        return digest((super().fingerprint(), jax.tree.map(data.as_array, lazy)))


def _random_states() -> tuple[Any, ...]:
    numpy_state = np.random.get_state(legacy=False)["state"]
    return (
        torch.get_rng_state().numpy().tobytes(),
        random.getstate(),
        numpy_state["pos"],
        numpy_state["key"][0],
    )
