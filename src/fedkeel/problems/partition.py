"""Splitting one data set among simulated clients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.errors import InputError
from fedkeel.values import check_choice, check_count, check_number

if TYPE_CHECKING:
    import pandas as pd


def partition(
    labels: Any, clients: int, by: str = "dirichlet", alpha: float = 0.5, seed: int = 0, *, shards: int = 2
) -> list[np.ndarray]:
    """Sorted row indices for each client. Every row is used once, and no client is empty.

    Args:
        labels: one label per row. "iid" and "quantity" use only their number.
        by: "iid": equal random shares. "dirichlet": each label's rows are divided in Dirichlet(`alpha`)
            proportions (Hsu et al., 2019). "shards": the rows are sorted by label and cut into equal shards,
            and each client draws `shards` of them (McMahan et al., 2017). "quantity": random rows, in
            shares whose sizes are Dirichlet(`alpha`).
        alpha: smaller is more uneven.
    """
    check_choice("by", by, ["dirichlet", "iid", "shards", "quantity"])
    check_count("clients", clients)
    check_count("shards", shards)
    check_count("seed", seed, least=0)
    check_number("alpha", alpha)
    pieces = clients * shards if by == "shards" else clients
    if not np.ndim(labels) or len(labels) < pieces:
        rows = len(labels) if np.ndim(labels) else 0
        raise InputError(
            f"{clients} clients need at least {pieces} rows, but labels has {rows}; ask for fewer"
        )

    generator = np.random.default_rng(seed)
    order = generator.permutation(len(labels))
    groups = _classes(labels)[1] if by in ("dirichlet", "shards") else np.zeros(len(labels), int)
    order = order[np.argsort(groups[order], kind="stable")]
    if by in ("iid", "shards"):
        owners = (generator.permutation(pieces) % clients)[np.arange(len(order)) * pieces // len(order)]
    else:
        owners = np.concatenate([_divide(generator, rows, clients, alpha) for rows in np.bincount(groups)])
    parts = _by_owner(order, owners, clients)
    return [np.sort(part) for part in _none_empty(parts)]


def label_counts(labels: Any, parts: Sequence[Any]) -> pd.DataFrame:
    """The rows that each client (a row of the table) holds of each label (a column)."""
    import pandas as pd

    classes, codes = _classes(labels)
    counts = [np.bincount(codes[np.asarray(part)], minlength=len(classes)) for part in parts]
    return pd.DataFrame(counts, columns=classes).rename_axis(index="client", columns="label")


def _classes(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, and each row's position among them."""
    labels = np.asarray(labels)
    if labels.size != len(labels):
        raise InputError(
            f"labels must hold one label per row, not have shape {labels.shape}; undo any one-hot coding"
        )
    if (labels != labels).any():
        raise InputError(f"the label of row {(labels != labels).argmax()} is missing; leave that row out")
    try:
        return np.unique(labels.ravel(), return_inverse=True)
    except TypeError:
        raise InputError("labels must all be numbers or all be text, with none missing") from None


def _divide(generator: np.random.Generator, rows: int, clients: int, alpha: float) -> np.ndarray:
    """The owner of each of a group's rows."""
    return np.repeat(
        np.arange(clients), generator.multinomial(rows, generator.dirichlet(np.full(clients, alpha)))
    )


def _by_owner(rows: np.ndarray, owners: np.ndarray, clients: int) -> list[np.ndarray]:
    ends = np.bincount(owners, minlength=clients).cumsum()
    return np.split(rows[np.argsort(owners, kind="stable")], ends[:-1])


def _none_empty(parts: list[np.ndarray]) -> list[np.ndarray]:
    """Each empty client takes a row from one of the largest. At a small alpha, redrawing may never end."""
    donors = sorted(range(len(parts)), key=lambda client: len(parts[client]))
    for client, part in enumerate(parts):
        if not len(part):
            while len(parts[donors[-1]]) < 2:
                donors.pop()
            parts[client], parts[donors[-1]] = np.split(parts[donors[-1]], [1])
    return parts
