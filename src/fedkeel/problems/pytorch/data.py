"""A client's rows for PyTorch: arrays that share the user's memory, or a `Dataset` that is read lazily."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch

from fedkeel.vector import Batch


@dataclass(frozen=True)
class Lazy:
    """A dataset whose items are read only when a batch needs them."""

    dataset: Any
    collate: Callable[[list[Any]], Batch]

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, rows: np.ndarray) -> Batch:
        return self.collate([self.dataset[row] for row in rows.tolist()])

    def part(self, rows: np.ndarray) -> "Lazy":
        return Lazy(torch.utils.data.Subset(self.dataset, rows.tolist()), self.collate)


def as_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def count_rows(data: Any) -> int:
    return len(data if isinstance(data, Lazy) else jax.tree.leaves(data)[0])


def take(data: Any, rows: Any) -> Any:
    return data.read(rows) if isinstance(data, Lazy) else jax.tree.map(lambda column: column[rows], data)
