"""The options with which XLA compiles for a CPU."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax

_ALWAYS = {
    # It compiles in four fifths of the time, and the loops run no slower.
    "xla_backend_optimization_level": 1,
    # Without this, each local step copies every layer that the backward pass reads.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}


class Tuning(enum.Enum):
    USUAL = _ALWAYS
    # It compiles in half the time. Closed-form gradients on whole clients run as fast; other loops do not.
    QUICK = _ALWAYS | {"xla_cpu_use_fusion_emitters": False}
    # Where each core has clients of its own, splitting a loop across cores only adds waiting, and the
    # order of operations that holds the least memory leaves most of the shared cache to the weights.
    ONE_CORE = _ALWAYS | {
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }


@functools.cache
def compiled(function: Callable[..., Any], tuning: Tuning, *static: str, donate: str | None = None) -> Any:
    """`jax.jit(function)` with these static arguments. It cannot be called from inside another trace."""
    options = tuning.value if jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnames=static, donate_argnames=donate, compiler_options=options)
