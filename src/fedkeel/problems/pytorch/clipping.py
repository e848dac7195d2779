"""A module's clipped gradients: all rows at once under `torch.vmap`, or where that fails one at a time."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedkeel.problems.clipping import Clipped, Drawn, RowGradients, chunk_rows, chunks
from fedkeel.problems.pytorch import data
from fedkeel.problems.pytorch.network import Replica
from fedkeel.problems.pytorch.objective import TorchLoss
from fedkeel.problems.pytorch.taps import Call, Dense, Gradients, Taps, gradients
from fedkeel.vector import Batch, Vector

log = logging.getLogger("fedkeel")


class Layout(NamedTuple):
    """What a row of zeros shows of the module, for rows of one form."""

    calls: list[Call]
    copied: list[int]
    """The arrays that something besides these calls reads. Each row differentiates a copy of its own."""
    rows: int
    """In a chunk."""


class OtherPath(Exception):
    """The module made other calls than in its trial. Under `vmap` no row's values can cause that."""


class Loss(nn.Module):
    """So that `functional_call` can put other tensors in place of the parameters."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self.module, self.forward = replica.module, replica.loss


class TorchRowGradients(RowGradients):
    def __init__(self, objective: TorchLoss) -> None:
        self.objective, self.network = objective, objective.network
        self.replica = self.network.fresh()
        self.loss = Loss(self.replica)
        self.layouts: dict[str, Layout | None] = {}
        self.warned = False

    def clipped(self, x: Vector, drawn: Drawn, clip: float, key: int) -> Iterator[Clipped]:
        self.replica.load(x, None)
        with self.objective.given(None, key).seeded(), torch.enable_grad():
            for batch in self._batches(drawn):
                layout = self._layout(batch)
                for chunk in chunks(batch, layout.rows if layout else 1):
                    yield from self._chunk(chunk, layout, clip)

    def _batches(self, drawn: Drawn) -> Iterator[Batch]:
        yield from _joined([data.take(c, rows) for c, rows in drawn if not isinstance(c, data.Lazy)])
        for client, rows in drawn:
            for part in chunks(rows, self.objective.piece(client)) if isinstance(client, data.Lazy) else ():
                yield from _joined([item for row in part for item in self._item(client, row)])

    def _item(self, client: data.Lazy, row: int) -> Iterator[Batch]:
        """It is read alone, since padding to a batch's longest row would make it depend on the others."""
        try:
            yield jax.tree.map(lambda v: np.asarray(data.as_array(v)), client.read(np.array([row])))
        except Exception as error:
            self._left_out(error)

    def _chunk(self, chunk: Batch, layout: Layout | None, clip: float) -> Iterator[Clipped]:
        try:
            tensors = self.network.tensors(chunk)
            found = self._together(tensors, layout) if layout else self._alone(tensors)
            yield self._total(found, clip)
        except Exception as error:
            if isinstance(error, OtherPath):
                for row in chunks(chunk, 1):
                    yield from self._chunk(row, None, clip)
            elif data.count_rows(chunk) == 1:
                self._left_out(error)
            else:
                # The others go together again, as they would without the rows at fault, and round alike.
                rows = list(chunks(chunk, 1))
                good = [row for row in rows if list(self._chunk(row, layout, clip))]
                for again in _joined(good) if len(good) < len(rows) else rows:
                    yield from self._chunk(again, layout, clip)

    def _left_out(self, error: Exception) -> None:
        """An error that reached the analyst would tell of one row."""
        if not self.warned:
            log.warning("private training leaves out each row on which the model fails, as here: %r", error)
        self.warned = True

    def _layout(self, batch: Batch) -> Layout | None:
        zeros = jax.tree.map(lambda v: np.zeros((2, *v.shape[1:]), v.dtype), batch)
        form = str(jax.tree.map(lambda v: (v.shape, v.dtype), zeros))
        if form not in self.layouts:
            hooked = any(parameter._backward_hooks for parameter in self.replica.parameters)
            # In 16 bits a row's rounding, which may follow the size of its batch, is too large to ignore.
            alone = hooked or self.network.half is not None
            try:
                with self.network.own_random_state():
                    self.layouts[form] = None if alone else self._tried(self.network.tensors(zeros))
            except Exception:  # such as a branch on a value, or an operator that `vmap` lacks
                self.layouts[form] = None
        return self.layouts[form]

    def _tried(self, zeros: Any) -> Layout:
        parameters, copied = self.replica.parameters, set[int]()
        while True:
            with Taps({id(p): i for i, p in enumerate(parameters) if i not in copied}) as taps:
                loss = self.replica.loss(jax.tree.map(lambda v: v[:1], zeros))
            reached = self.replica.gradients(loss) and self.network.local.unused if loss.requires_grad else ()
            looked_up = {call.weight for call in taps.calls if call.function is functional.embedding}
            others = {place for place, unused in enumerate(reached) if not unused}
            others |= {c.weight for c in taps.calls if c.function is not functional.embedding} & looked_up
            if others <= copied:
                break
            copied |= others
        found = self._together(zeros, Layout(taps.calls, sorted(copied), 2))
        held = sum(part[0].numel() for each in found.values() for part in each)
        outputs = sum(call.shape.numel() for call in taps.calls)
        return Layout(taps.calls, sorted(copied), chunk_rows(held + 8 * outputs))

    def _together(self, tensors: Any, layout: Layout) -> dict[int, Gradients]:
        rows, values, names = data.count_rows(tensors), self.replica.values, self.network.names
        places = {id(p): i for i, p in enumerate(self.replica.parameters) if i not in layout.copied}
        leaves, structure = jax.tree.flatten(tensors)

        def of_row(row: list[Tensor], zeros: list[Tensor], copies: list[Tensor]) -> tuple[Tensor, Any]:
            batch = jax.tree.unflatten(structure, [leaf[None] for leaf in row])
            own = {f"module.{names[place]}": copy for place, copy in zip(layout.copied, copies, strict=True)}
            with Taps(places, iter(zeros)) as taps:
                loss = torch.func.functional_call(self.loss, own, (batch,)) if own else self.loss(batch)
            if [call[:3] for call in taps.calls] != [call[:3] for call in layout.calls]:
                raise OtherPath
            return loss, taps.inputs

        zeros = [values[0].new_zeros(()).expand(rows, *call.shape).requires_grad_() for call in layout.calls]
        copies = [values[i].expand(rows, *values[i].shape).requires_grad_() for i in layout.copied]
        with warnings.catch_warnings(action="ignore"):  # that `vmap` loops over the rows for some operator
            losses, inputs = torch.vmap(of_row, randomness="different")(leaves, zeros, copies)
        slopes = torch.autograd.grad(losses.sum(), zeros + copies, materialize_grads=True)
        dense = {place: Dense(rows) for place, rows in zip(layout.copied, slopes[len(zeros) :], strict=True)}
        return gradients(layout.calls, inputs, slopes[: len(zeros)], values) | dense

    def _alone(self, row: Any) -> dict[int, Gradients]:
        found = self.replica.gradients(self.replica.loss(row))
        return {place: Dense(gradient[None]) for place, gradient in enumerate(found)}

    def _total(self, found: dict[int, Gradients], clip: float) -> Clipped:
        lengths = torch.stack([each.squares() for each in found.values()]).sum(0).sqrt()
        if not (finite := lengths.isfinite()).all():  # a scale of zero would not remove a NaN
            found = {
                place: type(each)(*(part.where(finite.view(-1, *[1] * (part.ndim - 1)), 0) for part in each))
                for place, each in found.items()
            }
        scales = lengths.clamp(min=clip).reciprocal().where(finite, 0)
        sums = [
            found[place].total(scales, value) if place in found else torch.zeros_like(value)
            for place, value in enumerate(self.replica.values)
        ]
        return Clipped(list(map(data.as_array, sums)), data.as_array(lengths))


def _joined(batches: Sequence[Batch]) -> Iterator[Batch]:
    """The rows of these batches of arrays, in one batch for each form that they have."""
    forms: dict[object, list[Batch]] = {}
    for batch in batches:
        leaves, structure = jax.tree.flatten(batch)
        forms.setdefault((structure, *((v.shape[1:], v.dtype) for v in leaves)), []).append(batch)
    for alike in forms.values():
        yield alike[0] if len(alike) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *alike)
