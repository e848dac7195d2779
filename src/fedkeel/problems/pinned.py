"""A user's JAX loss, together with the outside values that it read when its problem was built."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedkeel.problems.arrays import digest
from fedkeel.problems.keywords import call
from fedkeel.vector import Vector


class Pinned:
    """Equal to another only if both trace to the same program.

    JAX keeps compiled code by function. A loss that reads a global penalty would otherwise keep that of
    its first problem in all later ones.
    """

    program = constants = ""
    """Digests of the whole trace, and of its real numbers alone, which do not depend on JAX's version."""

    def __init__(self, function: Callable[..., Any], start: Vector, client: Any, buffers: Any) -> None:
        self.__wrapped__ = function  # which also gives this its signature

        def training(params: Any, batch: Any, buffers: Any) -> Any:
            return call(function, params, batch, buffers, np.uint32(0), training=True)

        # A loss that fails is tried again by its objective, which names the fault.
        with jax.enable_x64(start.double), contextlib.suppress(TypeError, ValueError, LookupError):
            traced = jax.make_jaxpr(training)(start.tree, client, buffers)
            text = re.sub(r"0x[0-9a-f]+", "", str(traced))
            arrays = [jax.random.key_data(value) if _is_key(value) else value for value in traced.consts]
            self.constants = digest((sorted(set(re.findall(r"([-+.\de]+):f\d+\[\]", text))), arrays))
            self.program = digest((text, self.constants))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Pinned)
            and self.program == other.program
            and self.__wrapped__ is other.__wrapped__
        )

    def __hash__(self) -> int:
        return hash(self.program)


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
