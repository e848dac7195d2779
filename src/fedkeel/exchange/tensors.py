"""Named arrays in the safetensors layout, written and read in place. That library copies them both ways."""

import json
import math
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from fedkeel.exchange.pieces import Buffer, Pieces

_TYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
LEAST_VIEWED = 2**16
"""A smaller array is copied, so that it does not keep a large message in memory."""


def write(arrays: Mapping[str, np.ndarray | Pieces]) -> Pieces:
    """`Pieces` stand for an array of bytes. The widest types come first, so that each is aligned."""
    header, contents, end = {}, [], 0
    for name, array in sorted(arrays.items(), key=lambda item: -getattr(item[1], "itemsize", 16)):
        if isinstance(array, Pieces):
            code, shape, content = "U8", [len(array)], array
        else:
            dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
            if dtype not in _CODES:
                raise TypeError(f"an array of {dtype} cannot be sent or saved")
            flat = array.astype(dtype, copy=False).ravel()
            code, shape, content = _CODES[dtype], list(array.shape), Pieces(flat.view(np.uint8).data)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end := end + len(content)]}
        contents.append(content)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Pieces(len(text).to_bytes(8, "little"), text, *contents)


def read(data: Buffer) -> dict[str, np.ndarray]:
    """Writable arrays, of which the large ones are views if `data` is itself writable."""
    view = memoryview(data)
    start = 8 + int.from_bytes(view[:8], "little")
    header, arrays, end = json.loads(bytes(view[8:start])), {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _TYPES[entry["dtype"]], entry["shape"]
        count, first = math.prod(shape), end
        end += count * dtype.itemsize
        if entry["data_offsets"] != [first, end] or min(shape, default=0) < 0:
            raise ValueError("the arrays do not lie end to end")
        array = np.frombuffer(view[start + first : start + end], dtype).reshape(shape)
        viewed = array.nbytes >= LEAST_VIEWED and array.flags.writeable and array.flags.aligned
        arrays[name] = array if viewed else array.copy()
    if start + end != len(view):
        raise ValueError("the arrays do not fill the message")
    return arrays
