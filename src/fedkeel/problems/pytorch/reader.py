"""From the rows that users have, such as dicts and `DataLoader`s, to batches of (inputs, targets)."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from fedkeel.errors import InputError
from fedkeel.problems.arrays import checked_clients
from fedkeel.problems.pytorch.data import Lazy, as_array
from fedkeel.vector import Batch

TARGETS = ("labels", "label", "targets", "target", "y")
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Reader:
    arguments: Mapping[str, inspect.Parameter]
    """Those of the module's `forward`."""
    collate: Collate | None
    own_loss: bool
    """Whether the module computes the loss."""
    passes_labels: bool
    """Whether a `forward` that takes the targets is given them."""

    def client(self, name: str, given: Any) -> Lazy | Batch:
        """A `Lazy`, or a pair (inputs, targets) of finite NumPy arrays."""
        if isinstance(given, DataLoader):
            own = self.collate if given.collate_fn is default_collate else given.collate_fn
            return replace(self, collate=own).client(name, _rows_of(name, given))
        if self.collate is None and type(given) is TensorDataset:
            given = given.tensors
        elif self.collate is None and type(given) is Subset and type(given.dataset) is TensorDataset:
            given = given.dataset[torch.as_tensor(np.asarray(given.indices), dtype=torch.long)]
        elif isinstance(given, torch.utils.data.Dataset) and not _is_indexed(given):
            raise InputError(f"the Dataset of client {name} needs a length and items by index")
        elif self.holds_rows(given):
            return Lazy(given, functools.partial(self.batch, name))
        elif self.collate is not None:
            raise InputError(f"collate takes rows, so client {name} must be a Dataset or a list of them")
        return checked_clients([name], [jax.tree.map(as_array, self._pair(name, given))])[0]

    def holds_rows(self, given: Any) -> bool:
        """Whether its items are rows, and not the columns of a client."""
        if isinstance(given, list):
            dicts = all(isinstance(row, Mapping) and row.keys() == given[0].keys() for row in given)
            pairs = len(given) > 2 and all(isinstance(row, tuple) for row in given)
            return dicts or pairs or self.collate is not None
        return _is_indexed(given) and not isinstance(given, tuple | Mapping | str | np.ndarray | torch.Tensor)

    def batch(self, name: str, rows: list[Any]) -> Batch:
        if self.collate is None:
            return self._pair(name, _stacked(name, rows))
        batch = self._pair(name, self.collate(rows))
        if any(np.shape(column)[:1] != (len(rows),) for column in jax.tree.leaves(batch)):
            raise InputError(
                f"the collate function of client {name} must give tensors with the rows on the first axis; "
                "pad the rows, and do not pack them"
            )
        return batch

    def _pair(self, name: str, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            return self._split(name, {key: value for key, value in batch.items() if not _is_text(value)})
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise InputError(
                f"client {name} must be a pair (inputs, targets), a dict of tensors, "
                "or a Dataset or DataLoader of such rows"
            )
        *parts, targets = (dict(part) if isinstance(part, Mapping) else part for part in batch)
        inputs = parts[0] if len(parts) == 1 else tuple(parts)
        if self.own_loss and (label := self._label_argument):
            columns = inputs if isinstance(inputs, tuple) else (inputs,)
            named = inputs if isinstance(inputs, dict) else dict(zip(self.arguments, columns, strict=False))
            inputs = {label: targets} | named
        return inputs, targets

    @property
    def _label_argument(self) -> str | None:
        return next((key for key in TARGETS if key in self.arguments), None)

    def _split(self, name: str, columns: dict[str, Any]) -> Batch:
        """As in Hugging Face's Trainer, a column that `forward` cannot take is left out."""
        key = next((key for key in TARGETS if key in columns), None)
        if key is None and not self.own_loss:
            raise InputError(
                f"the rows of client {name} have {', '.join(columns)}, but no targets; "
                f"name those one of {', '.join(TARGETS)}, or give a collate that returns (inputs, targets)"
            )
        targets = () if key is None else columns[key]
        inputs = {other: value for other, value in columns.items() if other != key}
        takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in self.arguments.values())
        if takes_any or not self.arguments.keys().isdisjoint(inputs):
            inputs = {other: value for other, value in inputs.items() if takes_any or other in self.arguments}
            if (
                key is not None
                and self.passes_labels
                and (self._label_argument or (takes_any and self.own_loss))
            ):
                inputs[self._label_argument or key] = targets
            return inputs, targets
        if len(inputs) == 1 and not (self.own_loss and self._label_argument is None):
            return self._pair(name, (*inputs.values(), targets))
        return columns, targets


def _is_indexed(given: Any) -> bool:
    return (
        hasattr(given, "__len__") and hasattr(given, "__getitem__") and not isinstance(given, IterableDataset)
    )


def _is_text(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and all(isinstance(item, str) for item in value))


def _stacked(name: str, rows: list[Any]) -> Any:
    """PyTorch's default, but for a dict's lists of numbers, such as tokens, which it would transpose."""

    def tensor(value: Any) -> Any:
        return torch.as_tensor(value) if isinstance(value, list) and not _is_text(value) else value

    if isinstance(rows[0], Mapping):
        rows = [{key: tensor(value) for key, value in row.items()} for row in rows]
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"the rows of client {name} cannot be stacked ({error}); "
            "give collate=, such as transformers.DataCollatorWithPadding(tokenizer)"
        ) from None


def _rows_of(name: str, loader: DataLoader) -> Any:
    """The rows that a pass over the loader gives. The run draws its own batches of them."""
    dataset: Any = loader.dataset
    if not _is_indexed(dataset):
        raise InputError(f"the Dataset of client {name} needs a length and items by index")
    if loader.batch_sampler is None:
        raise InputError(
            f"the DataLoader of client {name} has batch_size=None; give one whose items are rows"
        )
    if loader.batch_size is not None and type(loader.sampler) is RandomSampler:
        return dataset

    def one_pass() -> Sequence[int]:
        batches = [loader.sampler] if loader.batch_size is not None else loader.batch_sampler
        return sorted(int(row) for batch in batches or () for row in batch)

    with torch.random.fork_rng([]):
        rows = one_pass()
        if rows != one_pass() or isinstance(loader.sampler, torch.utils.data.WeightedRandomSampler):
            raise InputError(
                f"the sampler of client {name} draws other rows in each pass, which changes the loss; "
                "leave it out, and put any class weights in the loss"
            )
    return dataset if rows == list(range(len(dataset))) else Subset(dataset, rows)
