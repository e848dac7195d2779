"""The options with which XLA compiles for a CPU."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax

# It compiles in four fifths of the time, and the loops run no slower.
_LEVEL = {"xla_backend_optimization_level": 1}


class Tuning(enum.Enum):
    USUAL = _LEVEL
    # Half the time again. Closed-form gradients on whole clients run as fast; other loops up to 60% longer.
    QUICK = _LEVEL | {"xla_cpu_use_fusion_emitters": False}
    ONE_CORE = _LEVEL | {
        # Each core has clients of its own, so splitting a loop across cores only adds waiting.
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        # Without this, each local step copies every layer that the backward pass reads.
        "xla_cpu_copy_insertion_use_region_analysis": True,
    }


@functools.cache
def compiled(function: Callable[..., Any], tuning: Tuning, *static: str) -> Any:
    """`jax.jit(function)` with these static arguments. It cannot be called from inside another trace."""
    options = tuning.value if jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnames=static, compiler_options=options)
