"""A client's rows for PyTorch: arrays that share the user's memory, or a `Dataset` that is read lazily."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, default_collate

from fedkeel.errors import InputError
from fedkeel.problems.arrays import checked_clients


@dataclass(frozen=True)
class Lazy:
    """A dataset whose items are read only when a batch needs them."""

    name: str
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, rows: np.ndarray) -> tuple[Any, Any]:
        return _pair(self.name, default_collate([self.dataset[row] for row in rows.tolist()]))


def checked(name: str, client: Any) -> Any:
    """A `Lazy`, or a pair (inputs, targets) of finite NumPy arrays."""
    if type(client) is TensorDataset:
        client = client.tensors
    elif type(client) is Subset and type(client.dataset) is TensorDataset:
        client = client.dataset[torch.as_tensor(np.asarray(client.indices), dtype=torch.long)]
    elif isinstance(client, torch.utils.data.DataLoader):
        raise InputError(f"client {name} is a DataLoader; give its .dataset, and the method a batch_size")
    elif isinstance(client, Dataset):
        if isinstance(client, IterableDataset) or not isinstance(client, Sized):
            raise InputError(f"the Dataset of client {name} needs a length and items by index")
        return Lazy(name, client)
    return checked_clients([name], [jax.tree.map(as_array, _pair(name, client))])[0]


def _pair(name: str, client: Any) -> tuple[Any, Any]:
    if not isinstance(client, tuple | list) or len(client) < 2:
        raise InputError(f"client {name} must be a pair (inputs, targets), or a Dataset of such pairs")
    *inputs, targets = (dict(part) if isinstance(part, Mapping) else part for part in client)
    return inputs[0] if len(inputs) == 1 else tuple(inputs), targets


def as_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def count_rows(data: Any) -> int:
    return len(data if isinstance(data, Lazy) else jax.tree.leaves(data)[0])


def take(data: Any, rows: Any) -> Any:
    return data.read(rows) if isinstance(data, Lazy) else jax.tree.map(lambda column: column[rows], data)
