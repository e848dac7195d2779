"""The LIBSVM format of optimisation benchmarks: a label, then `index:value` pairs."""

import os
from array import array
from pathlib import Path

import numpy as np
from scipy import sparse

from fedkeel.errors import InputError
from fedkeel.tables.files.formats import unpack


def read_libsvm(
    path: str | os.PathLike[str], features: int | None = None
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Read a LIBSVM file, compressed or not, as the `(X, y)` that `fk.glm` takes.

    Indices count from 1, unless the file holds an index 0. Two-valued labels such as −1/+1 or 1/2 become
    0/1, the larger being 1. Give `features` so that several files get the same width.
    """
    labels, values, indices, ends = array("d"), array("d"), array("q"), array("q", [0])
    for number, line in enumerate(unpack(Path(path))[0].splitlines(), 1):
        label, *pairs = line.partition(b"#")[0].split() or [b""]
        item = label
        try:
            if label:
                labels.append(float(label))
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
    columns -= min(columns.min(), 1)
    width = int(columns.max()) + 1
    if features is not None and features < width:
        raise InputError(f"{path} has {width} features, more than features={features}")
    y = np.array(labels)
    if len(kinds := np.unique(y)) == 2:
        y = (y == kinds[1]).astype(float)
    elif np.array_equal(kinds, [-1]):
        y = np.zeros_like(y)
    shape = len(y), features or width
    return sparse.csr_matrix((np.array(values), columns, np.array(ends)), shape=shape), y
