"""The problem behind `fk.from_torch`: one trial batch shows what the module needs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fedkeel.errors import InputError
from fedkeel.problems.arrays import digest, form, nudged, private
from fedkeel.problems.divisor import check_no_hidden_divisor, check_not_a_sum, row_counts
from fedkeel.problems.objective import Objective
from fedkeel.problems.problem import Problem, named
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.attention import AttentionKernels
from fedkeel.problems.pytorch.behaviour import (
    FAULTS,
    Behaviour,
    check_frozen,
    draws_privately,
    fails_on_a_lone_row,
    observe,
)
from fedkeel.problems.pytorch.divisors import TorchDivisors
from fedkeel.problems.pytorch.isolation import reads_on_any_thread, sets_shared_state
from fedkeel.problems.pytorch.network import Network
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.pytorch.reader import Collate
from fedkeel.problems.pytorch.refusals import check_modes
from fedkeel.problems.pytorch.verify import (
    Reference,
    VerifiedSteps,
    same_on_own_stream,
    verified_kernels,
    verified_loss,
)
from fedkeel.problems.trial import batch_at, spaced, telling_places
from fedkeel.vector import Batch, Vector

LAZY_TRIAL_ROWS = 12
MOST_TRANSLATED_VALUES = 2_000_000  # beyond this both libraries are bound by the same matrix products
MOST_TRANSLATED_KERNELS = 4  # in a deeper network PyTorch's convolutions gain more than its Python loses


class TorchProblem(Problem):
    def __init__(
        self,
        module: Any,
        loss: Callable[[Any, Any], Any] | None,
        clients: Sequence[Any] | Mapping[Any, Any],
        weights: Sequence[Any] | Mapping[Any, Any] | None,
        device: Any,
        compile: bool,
        collate: Collate | None,
    ) -> None:
        self.network = Network(module, loss, device, collate)
        if isinstance(clients, DataLoader | Dataset):
            raise InputError(
                f"clients is one {type(clients).__name__}; give a list or a dict, with one for each"
            )
        names, values = named(clients)
        self.in_torch = TorchLoss(self.network, random=True, separable=False)
        rows = {name: self.in_torch.client(name, value) for name, value in zip(names, values, strict=True)}
        super().__init__(self.in_torch, rows, self.network.params(), weights)
        self.start = Vector.of(self.network.params())  # the private module never changes, so one copy serves
        self.clients = private(self.clients)
        lazy = any(isinstance(client, data.Lazy) for client in self.clients)
        self.network.reads_rows = lazy
        sizes = (value.batch_size for value in values if isinstance(value, DataLoader) and value.batch_size)
        self.batch_size = min(sizes, default=None)
        # Clients may differ in the shape of a row, as texts padded at each site do, if the module takes them.
        groups: dict[str, list[int]] = {}
        for index in np.argsort(-self.rows, kind="stable").tolist():
            client = self.clients[index]
            kind = "lazy" if isinstance(client, data.Lazy) else str(form(client))
            groups.setdefault(kind, []).append(index)
        (self.trial, seen), *_ = [self._tried(module, indices) for indices in groups.values()]

        self.buffers, network = seen.buffers, self.network
        network.stateful, network.other_generators = seen.stateful, seen.other_generators or lazy
        network.unused, network.activations = seen.unused, seen.activations
        network.attention = AttentionKernels() if seen.fused_attention else None
        check_frozen(network, nudged(self.start), self.buffers, self.trial)
        self._weighted, self._sampled = weights is not None, lazy
        self._weigh(self._weighted)
        separable = self._separable()
        self.objective = self.in_torch = TorchLoss(
            network,
            random=seen.draws or lazy,
            separable=separable and not self.uneven,
            joinable=not separable and self._joinable(),
            noisy=(seen.draws or lazy) and self._noisy(),
            hooked=seen.hooked,
            isolated=self._isolated(seen, lazy),
        )
        if len(self) > 1 and self.in_torch.threaded(self):
            kinds = {type(client.dataset): client for client in self.clients if isinstance(client, data.Lazy)}
            network.reads_on_any_thread = all(reads_on_any_thread(self.in_torch, c) for c in kinds.values())
        network.doubles_lone_rows = (separable or self.uneven) and fails_on_a_lone_row(network, self.trial)
        self._steps = VerifiedSteps(None)
        if seen.recordable and network.device.type == "cpu" and not network.half:
            self._quicken(seen, replay=compile and len(groups) == 1 and not lazy)

    def _quicken(self, seen: Behaviour, replay: bool) -> None:
        """Take whichever quicker ways give the module's own numbers."""
        network, trial = self.network, self._reference()
        if not any(seen.unused):  # so the trial goes through every layer
            network.channels_last = verified_kernels(trial)
        small = sum(value.numel() for value in network.module.state_dict().values()) <= MOST_TRANSLATED_VALUES
        if not (replay and small) or draws_privately(network, self.trial):
            return
        if len(network.channels_last) <= MOST_TRANSLATED_KERNELS:
            self._steps = VerifiedSteps(trial)
        if self.in_torch.separable and not (seen.draws or seen.buffers):
            self.objective = verified_loss(trial) or self.in_torch

    @property
    def tolerance(self) -> float:
        network = self.network
        if network.device.type == "cuda" and network.dtype == torch.float32 and not network.half:
            return 2 * torch.finfo(torch.float16).eps  # as many digits as TF32 leaves a convolution
        return 2 * torch.finfo(network.half).eps if network.half else super().tolerance

    def in_loop(self, batch_size: int) -> Objective | None:
        in_torch = isinstance(self.objective, TorchLoss)
        return self._steps.get(batch_size) if in_torch else super().in_loop(batch_size)

    def recheck(self) -> None:
        check_modes(self.network.device.type)
        self._steps.recheck()

    def count_every_row(self) -> None:
        divisors = self.row_counts and self.row_counts.divisors
        if self._sampled and isinstance(divisors, TorchDivisors) and divisors.plain:
            divisors.samples_lazy = self._sampled = False
            self.count_rows_by(self.row_counts, self._weighted)

    def frozen(self) -> str:
        return digest(self.network.frozen(changing=self.buffers or ()))

    def _weigh(self, weighted: bool) -> None:
        objective, x = self.in_torch.given(self.buffers, 0), nudged(self.start)

        def loss(batch: Batch, key: int = 0) -> float:
            return float(objective.given(self.buffers, key).loss(x, batch, None))

        trial = jax.tree.map(data.as_array, self.trial)
        first = loss(trial)
        noise = max(abs(loss(trial, key) - first) for key in (2, 4))  # a VAE draws in evaluation too
        tolerance = self.tolerance + 5 * noise / (abs(first) or 1)
        counts, divisors = None, TorchDivisors(objective)
        with contextlib.suppress(RuntimeError):  # it takes batches of one size only
            counts = row_counts(divisors, loss, trial, tolerance, strict=not weighted)
            if not (weighted or self.sums_are_alike):
                check_not_a_sum(loss, trial, noise + self.tolerance * abs(first) / 2)
            if counts is None and not weighted:
                check_no_hidden_divisor(divisors, loss, trial, tolerance)
        self.count_rows_by(counts, weighted)

    def _joinable(self) -> bool:
        objective, x = self.in_torch.given(self.buffers, 0), nudged(self.start)
        try:
            joined = objective.loss_of_joined(x, self.trial, max(data.count_rows(self.trial) // 2, 2))
        except FAULTS:
            return False
        return not joined.ndim and np.allclose(joined, objective.loss(x, self.trial, None), self.tolerance, 0)

    def _tried(self, module: Any, indices: list[int]) -> tuple[Any, Behaviour]:
        """A batch of these clients, which have one form, and what the module does on it."""
        clients = [self.clients[index] for index in indices]
        if isinstance(clients[0], data.Lazy):
            places = [(0, row) for row in spaced(len(clients[0]), LAZY_TRIAL_ROWS).tolist()]
        else:
            places = telling_places(clients)

        def tried(places: list[tuple[int, int]]) -> tuple[Any, Behaviour]:
            places = places * 2 if len(places) == 1 else places
            if isinstance(clients[0], data.Lazy):
                batch = self.in_torch.take(clients[0], np.array([row for _, row in places]))
            else:
                batch = batch_at(clients, places)
            return batch, observe(self.network, batch, module, self.names[indices[places[0][0]]])

        try:
            return tried(places)
        except InputError:
            if self.network.half and not self.network.narrows_inputs:
                self.network.narrows_inputs = True
                return self._tried(module, indices)
            for owner in sorted({owner for owner, _ in places}):  # to name the client at fault
                tried([place for place in places if place[0] == owner])
            raise

    def _noisy(self) -> bool:
        """Whether other seeds give another loss. A dataset or a device may draw nothing after all."""
        lazy = next((client for client in self.clients if isinstance(client, data.Lazy)), None)

        def loss(key: int) -> float:
            objective = self.in_torch.given(self.buffers, 2 * key)
            batch = self.trial if lazy is None else objective.take(lazy, spaced(len(lazy)))
            return float(objective.loss_and_gradient(nudged(self.start), batch, None)[0])

        first, *others = map(loss, range(3))
        return not np.allclose(others, first, rtol=super().tolerance / 20, atol=0)

    def _isolated(self, seen: Behaviour, lazy: bool) -> bool:
        """A generator of the user's, or a saved state as checkpointing keeps, gives another gradient."""
        if seen.other_generators or seen.stateful_loss or self.network.device.type != "cpu":
            return False
        if len(self) == 1 and not seen.draws:  # it has no use for a thread or a stream
            return False
        trial = self._reference()
        return same_on_own_stream(trial) and not sets_shared_state(trial.own, self.trial, seen.draws or lazy)

    def _reference(self) -> Reference:
        return Reference(self.in_torch.given(self.buffers, 0), nudged(self.start), self.trial, self.tolerance)

    def _separable(self) -> bool:
        batch, x = self.trial, nudged(self.start)
        if (rows := data.count_rows(batch)) < 4:
            return False
        objective = self.in_torch.given(self.buffers, 0)
        whole = objective.loss(x, batch, None)
        splits = [np.array_split(np.arange(rows), count) for count in (2, rows // 2)]
        means = [sum(objective.loss(x, data.take(batch, p), None) * len(p) for p in s) / rows for s in splits]
        return bool(np.allclose(means, whole, rtol=self.tolerance, atol=0))

    def model(self, params: Any, what: str = "start") -> Vector:
        return super().model(jax.tree.map(data.as_array, params), what)

    def trained(self, params: Any, buffers: Any) -> torch.nn.Module:
        return self.network.trained(self.model(params), buffers)

    def fingerprint(self) -> str:
        """A lazy dataset is known by its length and a few items, since reading it all may take hours."""
        lazy = [self.in_torch.take(c, spaced(len(c))) for c in self.clients if isinstance(c, data.Lazy)]
        module = self.network.module
        layers = re.sub(r"0x[0-9a-f]+", "", repr(module))
        fixed = [*(p for p in module.parameters() if not p.requires_grad), *module.buffers()]
        objective = self.in_torch.given(self.buffers, 0)
        in_training = self.rounded(objective.loss_and_gradient(nudged(self.start), self.trial, None)[0])
        return digest(
            (
                super().fingerprint(),
                self.rows,
                layers,
                in_training,
                jax.tree.map(data.as_array, (lazy, fixed)),
            )
        )
