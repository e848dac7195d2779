"""The LIBSVM format of optimisation benchmarks: a label, then `index:value` pairs."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import sparse

from fedkeel.errors import InputError
from fedkeel.tables.files.packed import unpack


def read_libsvm(
    path: str | os.PathLike[str],
    features: int | None = None,
    *,
    labels: Sequence[float] | None = None,
    zero_based: bool | None = None,
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Read a LIBSVM file, compressed or not, as the `(X, y)` that `fk.glm` takes.

    Args:
        path: the file. In a whole data set, two labels such as −1/+1 or 1/2 become 0/1, and indices count
            from 1 unless one is 0.
        features: the width of a data set of which this file is a shard. What a shard happens to hold then
            decides nothing: −1/+1 become 0/1, and any other pair of labels, or an index 0, must be stated.
        labels: all the labels of the data set, which become 0, 1, 2, … in this order.
        zero_based: whether indices count from 0.
    """
    found, values, indices, ends = array("d"), array("d"), array("q"), array("q", [0])
    for number, line in enumerate(unpack(Path(path)).content.splitlines(), 1):
        label, *pairs = line.partition(b"#")[0].split() or [b""]
        item = label
        try:
            if label:
                found.append(float(label))
                for item in pairs:
                    index, value = item.split(b":")
                    if index != b"qid":
                        indices.append(int(index))
                        values.append(float(value))
                ends.append(len(values))
        except (ValueError, OverflowError):
            shown = item.decode(errors="replace")[:40]
            raise InputError(
                f'{path}, line {number}: "{shown}" is not a label or an index:value pair'
            ) from None
    columns = np.array(indices)
    if not len(columns) or columns.min() < 0:
        raise InputError(
            f"{path} is not in LIBSVM format: it needs index:value pairs, with no negative index"
        )
    if columns.min() == 0 and not zero_based and (features is not None or zero_based is False):
        raise InputError(
            f"{path} has an index 0. If its indices count from 0, read every shard with zero_based=True"
        )
    columns -= 0 if zero_based else min(columns.min(), 1)
    width = int(columns.max()) + 1
    if features is not None and features < width:
        raise InputError(f"{path} has {width} features, more than features={features}")
    y = _outcome(np.array(found), labels, features is not None, str(path))
    shape = len(y), features or width
    return sparse.csr_matrix((np.array(values), columns, np.array(ends)), shape=shape), y


def _outcome(y: np.ndarray, labels: Sequence[float] | None, is_shard: bool, path: str) -> np.ndarray:
    kinds, codes = np.unique(y, return_inverse=True)
    if labels is not None:
        if unlisted := [kind for kind in kinds if kind not in labels]:
            raise InputError(f"{path} has the label {unlisted[0]:g}, which is not among labels={labels}")
        return np.array([list(labels).index(kind) for kind in kinds], float)[codes]
    if set(kinds) in ({-1}, {0}, {-1, 1}, {0, 1}) or (len(kinds) == 2 and not is_shard):
        return (y > (kinds[0] if len(kinds) == 2 else 0)).astype(float)
    if len(kinds) == (2 if is_shard else 1):
        raise InputError(
            f"{path} has only the label(s) {' and '.join(f'{kind:g}' for kind in kinds)}, which other shards "
            "may number differently. Read every shard with all the labels in order, as in labels=[1, 2]"
        )
    return y
