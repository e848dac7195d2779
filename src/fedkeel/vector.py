"""A pytree with arithmetic, and the few scalar operations that must work on every engine.

Leaves are NumPy arrays (of floats or `Fraction`s), JAX arrays or JAX tracers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from numbers import Real
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# The kinds of value that pass through every engine. No one class covers NumPy, JAX, PyTorch and fractions,
# so these name what is meant, and a type checker takes them on trust.
Scalar: TypeAlias = Any
"""One number: Python's, a `Fraction`, or an array with no axes, which may be traced."""
Array: TypeAlias = Any
"""NumPy's or JAX's, or a tensor inside PyTorch's local loop."""
Key: TypeAlias = Any
"""32 random bits, as a `Scalar`."""
Tree: TypeAlias = Any
"""A pytree of arrays: parameters, buffers, a client's memory, a message."""
Batch: TypeAlias = Any
"""Some rows of one client, in the form that its objective reads."""


@jax.tree_util.register_pytree_node_class
class Vector:
    """A model, gradient or control. `+ - * /` act leaf by leaf, with another vector or a scalar."""

    __slots__ = ("leaves", "structure")
    __array_ufunc__ = None  # so that NumPy leaves `scalar * vector` to `__rmul__`

    def __init__(self, leaves: Iterable[Array], structure: Any) -> None:
        self.leaves = tuple(leaves)
        self.structure = structure

    @classmethod
    def of(cls, tree: Tree) -> Vector:
        return cls(*jax.tree.flatten(tree))

    @property
    def tree(self) -> Tree:
        """The values in the shape that the user gave them."""
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @property
    def double(self) -> bool:
        """Whether JAX needs its 64-bit mode for it."""
        return any(leaf.dtype == np.float64 for leaf in self.leaves)

    def map(self, function: Callable[..., Any], *others: Vector) -> Vector:
        """Apply `function` to each leaf, and to the matching leaves of `others`."""
        return Vector(map(function, self.leaves, *(other.leaves for other in others)), self.structure)

    def zeros(self) -> Vector:
        return self.map(lambda leaf: namespace(leaf).zeros_like(leaf))

    def dot(self, other: Vector) -> Scalar:
        return reduce(operator.add, map(_dot, self.leaves, other.leaves))

    def square(self) -> Scalar:
        """The squared length, which stays exact in fractions."""
        return self.dot(self)

    def norm(self) -> Scalar:
        return sqrt(self.square())

    def sqrt(self) -> Vector:
        """Each value's root, with a slope of zero at zero so that a round at rest has a derivative."""

        def root(leaf: Array) -> Array:
            positive = leaf + (leaf == 0)
            return (positive.sqrt() if hasattr(leaf, "sqrt") else namespace(leaf).sqrt(positive)) * (
                leaf != 0
            )

        return self.map(root)

    def flat(self) -> Array:
        """All values as one array. Too slow for a local loop."""
        return namespace(*self.leaves).concatenate([ravel(leaf) for leaf in self.leaves])

    def like(self, flat: Array) -> Vector:
        """The inverse of `flat`: a vector of these shapes and types. Leading axes of `flat` are kept."""
        leaves, start = [], 0
        for leaf in self.leaves:
            stop = start + math.prod(leaf.shape)
            part = flat[..., start:stop].reshape(flat.shape[:-1] + leaf.shape)
            leaves.append(part if part.dtype == leaf.dtype else part.astype(leaf.dtype))
            start = stop
        return Vector(leaves, self.structure)

    def _apply(self, operation: Callable[[Any, Any], Any], other: Vector | Scalar) -> Vector:
        if isinstance(other, Vector):
            return Vector(map(operation, self.leaves, other.leaves), self.structure)
        return Vector([operation(leaf, scalar_for(leaf, other)) for leaf in self.leaves], self.structure)

    def __add__(self, other: Vector | Scalar) -> Vector:
        return self._apply(operator.add, other)

    def __sub__(self, other: Vector | Scalar) -> Vector:
        return self._apply(operator.sub, other)

    def __mul__(self, other: Vector | Scalar) -> Vector:
        return self._apply(operator.mul, other)

    def __truediv__(self, other: Vector | Scalar) -> Vector:
        return self._apply(operator.truediv, other)

    def __neg__(self) -> Vector:
        return self.map(operator.neg)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"Vector({self.tree!r})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Iterable[Array]) -> Vector:
        return cls(leaves, structure)


def scalar_for(leaf: Array, scalar: Scalar) -> Scalar:
    """`scalar` in a form that does not widen the floating type of `leaf`."""
    if isinstance(scalar, np.generic | np.ndarray):
        return scalar.item()
    if isinstance(scalar, jax.Array) and jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
        return scalar.astype(jnp.result_type(leaf))
    return scalar


def ravel(leaf: Array) -> Array:
    return namespace(leaf).ravel(leaf)


def _dot(a: Array, b: Array) -> Scalar:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype.char in "fd":
        return np.einsum("i,i", a.ravel(), b.ravel())  # not BLAS, whose threads would spin on busy cores
    product = a * b
    return product.sum() if hasattr(product, "sum") else product


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_finite(tree: Tree) -> bool:
    """Fractions, whole numbers and values that are being differentiated count as finite."""
    arrays = (np.asarray(leaf) for leaf in jax.tree.leaves(tree) if not isinstance(leaf, jax.core.Tracer))
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind in "fV")


def on_host(tree: Tree) -> Tree:
    """The tree with NumPy views in place of JAX's arrays, so that arithmetic on it compiles nothing."""

    def view(leaf: Array) -> Any:
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return np.asarray(leaf) if concrete else leaf

    return jax.tree.map(view, tree)


def where(condition: Scalar, a: Tree, b: Tree) -> Tree:
    """`a if condition else b`, for scalars, vectors or any two like pytrees, also in a trace."""
    if isinstance(condition, jax.core.Tracer):
        return jax.tree.map(lambda u, v: jnp.where(condition, u, v), a, b)
    return a if condition else b


def minimum(a: Scalar, b: Scalar) -> Scalar:
    return where(a < b, a, b)


def maximum(a: Scalar, b: Scalar) -> Scalar:
    # A PyTorch tensor is not compared in Python, which would fetch it from its device.
    return a.clamp(min=b) if hasattr(a, "clamp") else where(a > b, a, b)


def sqrt(value: Scalar) -> Scalar:
    """The root of a scalar that only rounding can have made negative."""
    value = maximum(value, 0) if hasattr(value, "clamp") else where(value < 0, 0, value)
    return math.sqrt(as_float(value)) if isinstance(value, Real | np.ndarray) else value**0.5


def ratio(a: Scalar, b: Scalar) -> Scalar:
    """`a / b`, or NaN where `b` is zero."""
    return where(b == 0, math.nan, a / where(b == 0, 1, b))


def quotient(a: Scalar, b: Scalar) -> Scalar:
    """`a / b`, or zero unless `b` is positive."""
    return where(b > 0, a / where(b > 0, b, 1), 0 * a)


def as_float(value: Scalar) -> float:
    try:
        return float(value)
    except OverflowError:  # a fraction has no upper limit
        return math.inf if value > 0 else -math.inf
