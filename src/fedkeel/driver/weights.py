"""A trained model as the content of a safetensors file, which any framework can read."""

import itertools

import jax
import numpy as np
import safetensors.numpy

from fedkeel.problems.problem import Problem
from fedkeel.vector import Tree

FORMAT_VERSION = 1


def weights_file(
    problem: Problem, params: Tree, buffers: Tree, shared_only: bool = False, **about: str
) -> bytes:
    """A PyTorch module's whole `state_dict`; otherwise the parameters and buffers, under dotted names.

    Across real sites the coordinator has only what was trained, so frozen weights are not in the file.
    """
    metadata = {"fedkeel_format_version": str(FORMAT_VERSION), **about}
    left_out = set(itertools.compress(problem.array_names, problem.personal if shared_only else ()))
    if problem.has_module:
        from safetensors.torch import save

        state = problem.trained(params, buffers).state_dict()
        # Copies, since the format refuses tensors that share memory, as tied weights do.
        tensors = {name: v.cpu().contiguous().clone() for name, v in state.items() if name not in left_out}
        return save(tensors, metadata | {"format": "pt"})  # what Hugging Face's loaders look for
    named = zip(problem.array_names, jax.tree.leaves((params, buffers)), strict=True)
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in named if name not in left_out}
    return safetensors.numpy.save(arrays, metadata | {"format": "np"})
