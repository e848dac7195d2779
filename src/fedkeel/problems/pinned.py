"""A user's JAX loss, together with the outside values that it read when its problem was built."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from fedkeel.errors import InputError
from fedkeel.problems.arrays import digest
from fedkeel.problems.draws import held_by, numbers_in
from fedkeel.problems.keywords import call
from fedkeel.vector import Batch, Tree, Vector


class Pinned:
    """Equal to another only if both trace to the same program.

    JAX keeps compiled code by function. A loss that reads a global penalty would otherwise keep that of
    its first problem in all later ones.
    """

    program = constants = ""
    """Digests of the whole trace, and of its real numbers alone, which do not depend on JAX's version."""

    def __init__(self, function: Callable[..., Any], start: Vector, client: Any, buffers: Any) -> None:
        self.__wrapped__ = function  # which also gives this its signature

        self._tried = start, jax.tree.map(lambda column: column[[0, 0]], client), buffers
        # A loss that fails is tried again by its objective, which names the fault.
        with contextlib.suppress(TypeError, ValueError, LookupError):
            traced = self._traced(start, client, buffers)
            text = re.sub(r"0x[0-9a-f]+", "", str(traced))
            self.constants = digest((sorted(set(re.findall(r"([-+.\de]+):f\d+\[\]", text))), held_by(traced)))
            self.program = digest((text, self.constants))
        if self.program and numbers_in(traced) != numbers_in(self._traced(start, client, buffers)):
            raise InputError(
                "the loss holds other numbers each time it is traced, as if drawn by NumPy or Python, and "
                "one draw would be kept for good; give it an argument called key, and draw with jax.random"
            )

    def _traced(self, start: Vector, batch: Batch, buffers: Tree) -> ClosedJaxpr:
        def training(params: Tree, batch: Batch, buffers: Tree) -> Any:
            return call(self.__wrapped__, params, batch, buffers, np.uint32(0), training=True)

        with jax.enable_x64(start.double):
            return jax.make_jaxpr(training)(start.tree, batch, buffers)

    def frozen(self) -> str:
        """A digest of the real arrays that the loss reads, on a batch of the same size at every site."""
        held = held_by(self._traced(*self._tried))
        return digest([array for array in held if jnp.issubdtype(array.dtype, jnp.floating)])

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
