"""A trained model as a safetensors file, which any framework can read."""

from os import PathLike

import jax
import numpy as np
import safetensors.numpy

from fedkeel import storage
from fedkeel.driver.result import Result
from fedkeel.problems.loading import leaf_names

FORMAT_VERSION = 1


def save_weights(result: Result, path: str | PathLike[str]) -> None:
    """A PyTorch module's whole `state_dict`; otherwise the parameters and buffers, under dotted names.

    Across real sites the coordinator has only what was trained, so frozen weights are not in the file.
    """
    metadata = {
        "format": "pt",  # what Hugging Face's loaders look for
        "fedkeel_format_version": str(FORMAT_VERSION),
        "method": result.method.label,
        "rounds": str(result.rounds),
        "status": result.status,
    }
    if (module := getattr(result, "module", None)) is not None:
        from safetensors.torch import save

        # Copies, since the format refuses tensors that share memory, as tied weights do.
        content = save(
            {name: v.cpu().contiguous().clone() for name, v in module.state_dict().items()}, metadata
        )
    else:
        told = getattr(result.problem, "about", None)  # by real sites, whose trees the analyst lacks
        names = told["arrays"] if told else leaf_names(result.problem)
        arrays = [np.asarray(leaf, order="C") for leaf in jax.tree.leaves((result.params, result.buffers))]
        content = safetensors.numpy.save(dict(zip(names, arrays, strict=True)), metadata | {"format": "np"})
    storage.write(path, content)
