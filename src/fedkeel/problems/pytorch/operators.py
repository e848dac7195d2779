"""PyTorch's operators in JAX, by their ATen names and with their ATen arguments."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedkeel.problems.pytorch.gru import gru
from fedkeel.randomness import coins

MEAN, SUM = 1, 2  # ATen's codes for a loss's reduction
IGNORED_CLASS = -100

Operators = dict[str, Callable[..., Any]]


class Untranslatable(Exception):
    pass


def _reduced(losses: Any, reduction: int) -> Any:
    return losses.mean() if reduction == MEAN else losses.sum() if reduction == SUM else losses


def _log_loss(logs: Any, target: Any, weight: Any, reduction: int, ignored: int) -> tuple[Any, None]:
    chosen = (jnp.arange(logs.shape[-1]) == target[..., None]) & (target != ignored)[..., None]
    weight = 1 if weight is None else weight
    losses = -jnp.where(chosen, weight * logs, 0).sum(axis=-1)
    counted = jnp.where(chosen, weight, 0).sum()
    return (losses.sum() / counted if reduction == MEAN else _reduced(losses, reduction)), None


def _plain_log_loss(logs: Any, target: Any, weight: Any, reduction: int, ignored: int) -> tuple[Any, None]:
    if weight is not None or ignored != IGNORED_CLASS:
        raise Untranslatable("a weighted or masked loss is not a mean over rows")
    chosen = jnp.where(jnp.arange(logs.shape[-1]) == target[..., None], logs, 0)
    return _reduced(-chosen.sum(axis=-1), reduction), None


def _logit_loss(
    logits: Any, target: Any, weight: Any = None, positive: Any = None, reduction: int = MEAN
) -> Any:
    factor = 1 if positive is None else 1 + (positive - 1) * target
    losses = (1 - target) * logits + factor * jax.nn.softplus(-logits)
    return _reduced(losses if weight is None else weight * losses, reduction)


@jax.custom_jvp
def _probability_losses(chance: Any, target: Any) -> Any:
    return -target * jnp.maximum(jnp.log(chance), -100) - (1 - target) * jnp.maximum(jnp.log1p(-chance), -100)


# PyTorch's own slopes, which stay finite at a chance of 0 or 1.
_probability_losses.defjvps(
    lambda change, _, chance, target: change * (chance - target) / jnp.maximum(chance * (1 - chance), 1e-12),
    lambda change, _, chance, target: -change * jax.scipy.special.logit(chance),
)


def _probability_loss(chance: Any, target: Any, weight: Any = None, reduction: int = MEAN) -> Any:
    return _reduced(_probability_losses(chance, target) * (1 if weight is None else weight), reduction)


def _huber_loss(output: Any, target: Any, reduction: int = MEAN, delta: float = 1.0) -> Any:
    inner = _clamped(output - target, -delta, delta)
    return _reduced(inner * (output - target - inner / 2), reduction)


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Any, None, None]:
    axes = tuple(range(-len(shape), 0))
    scaled = (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + eps)
    return _affine(scaled, weight, bias), None, None


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _squeeze(x: Any, dim: Any = None) -> Any:
    return jnp.squeeze(x, dim) if dim is None or x.shape[dim] == 1 else x


def _convolution(x: Any, kernel: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Any:
    transposed, _, groups = rest
    if transposed or groups > 1 or x.ndim != 4:
        raise Untranslatable("only plain convolutions of images are quicker in JAX")
    pads, layout = [(pad, pad) for pad in padding], ("NHWC", "OIHW", "NHWC")
    y = jax.lax.conv_general_dilated(jnp.moveaxis(x, 1, -1), kernel, stride, pads, None, dilation, layout)
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


def _max_pool(x: Any, window: Any, stride: Any = (), *rest: Any) -> tuple[Any, None]:
    if rest or list(stride or window) != list(window) or x.ndim != 4:
        raise Untranslatable("only windows that tile the image are quicker in JAX")
    tile = (1, window[0], window[-1], 1)
    pooled = jax.lax.reduce_window(jnp.moveaxis(x, 1, -1), -jnp.inf, jax.lax.max, tile, tile, "VALID")
    return jnp.moveaxis(pooled, -1, 1), None


def _batch_norm(
    x: Any, weight: Any, bias: Any, means: Any, variances: Any, *settings: Any
) -> tuple[Any, ...]:
    """PyTorch's three outputs, and then the running statistics."""
    (training, momentum, eps), x = settings, jnp.moveaxis(x, 1, -1)
    mean, variance, axes = means, variances, tuple(range(x.ndim - 1))
    if training:
        mean, count = x.mean(axes), x.size // x.shape[-1]
        variance = ((x - jax.lax.stop_gradient(mean)) ** 2).mean(axes)  # whose slope in the mean is zero
    if training and means is not None:
        means = means + momentum * (mean - means)
        variances = variances + momentum * (variance * count / (count - 1) - variances)
    y = _affine((x - mean) * jax.lax.rsqrt(variance + eps), weight, bias)
    return jnp.moveaxis(y, -1, 1), None, None, means, variances


def _embedding(table: Any, tokens: Any, padding: int = -1, by_frequency: bool = False, *_: Any) -> Any:
    if by_frequency:
        raise Untranslatable("gradients that are scaled by frequency")
    rows = jnp.asarray(table)[tokens]
    return (
        rows if padding < 0 else jnp.where((tokens == padding)[..., None], jax.lax.stop_gradient(rows), rows)
    )


def _converted(x: Any, dtype: Any = None, **_: Any) -> Any:
    return x if dtype is None else x.astype(jax.dtypes.canonicalize_dtype(str(dtype).removeprefix("torch.")))


def _sliced(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return jax.lax.slice_in_dim(x, *slice(start, end, step).indices(x.shape[dim]), axis=dim)


def _expanded(x: Any, sizes: list[int]) -> Any:
    kept = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [old if new == -1 else new for new, old in zip(sizes, kept, strict=True)])


def _split(x: Any, size: int, dim: int = 0) -> list[Any]:
    return jnp.split(x, list(range(size, x.shape[dim], size)), dim)


def _filled(x: Any, mask: Any, value: Any) -> Any:
    return jnp.where(mask, jnp.asarray(value, x.dtype), x)


def _clamped(x: Any, least: Any = None, most: Any = None) -> Any:
    """At a bound the whole slope is kept, where `jnp.clip` would halve it."""
    x = x if least is None else jnp.where(x < least, least, x)
    return x if most is None else jnp.where(x > most, most, x)


def _largest(x: Any, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
    """The slope goes to the first of equal values."""
    places = x.argmax(dim, keepdims=True)
    values = jnp.take_along_axis(x, places, dim)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _safe_softmax(x: Any, dim: int) -> Any:
    """Zeros, and not NaN, for a query whose every key is masked."""
    return jax.nn.softmax(x, dim, where=x != -jnp.inf)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    _: float = 0,
    causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> tuple[Any, None]:
    """The fused kernel, which a CPU uses only without dropout."""
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    scores = scores if attn_mask is None else scores + attn_mask
    if causal:
        scores = jnp.where(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -jnp.inf)
    return _safe_softmax(scores, -1) @ value, None


PLAIN: Operators = {
    "addmm": lambda bias, a, b: a @ b + bias,
    "mm": jnp.matmul,
    "mv": jnp.matmul,
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "clone": lambda x, memory_format=None: x,
    "t": jnp.transpose,
    "view": jnp.reshape,
    "_unsafe_view": jnp.reshape,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "select": lambda x, dim, index: jax.lax.index_in_dim(x, index, dim, keepdims=False),
    "cat": lambda parts, dim=0: jnp.concatenate(parts, dim),
    "detach": jax.lax.stop_gradient,
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": jnp.negative,
    "pow": lambda a, b: a**b,
    "exp": jnp.exp,
    "mean": lambda x, dim=None, keepdim=False: x.mean(tuple(dim) if dim else None, keepdims=keepdim),
    "sum": lambda x, dim=None, keepdim=False: x.sum(tuple(dim) if dim else None, keepdims=keepdim),
    "relu": jax.nn.relu,
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "native_layer_norm": _layer_norm,
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "nll_loss_forward": _plain_log_loss,
    "binary_cross_entropy_with_logits": _logit_loss,
    "mse_loss": lambda output, target, reduction=MEAN: _reduced((output - target) ** 2, reduction),
}
"""Those of a module that runs whole on the compiled engine."""

TRAINING: Operators = {
    **PLAIN,
    **{f"{name}_": PLAIN[name] for name in ("add", "sub", "mul", "div", "relu", "leaky_relu", "silu")},
    "bernoulli_": lambda x, chance=0.5, *, keys: coins(next(keys), x.shape, chance).astype(x.dtype),
    "empty": lambda size, **_: jnp.zeros(size),
    "empty_like": lambda x, **_: jnp.zeros_like(x),
    "new_empty": lambda x, size, **_: jnp.zeros(size, x.dtype),
    "native_batch_norm": _batch_norm,
    "nll_loss_forward": _log_loss,
    "embedding": _embedding,
    "elu": lambda x, alpha=1, scale=1, inner=1: (
        scale * jnp.where(x > 0, x, jax.nn.elu(inner * _clamped(x, most=0), alpha))
    ),
    "_to_copy": _converted,
    "slice": _sliced,
    "alias": lambda x: x,
    "permute": jnp.transpose,
    "transpose": jnp.swapaxes,
    "expand": _expanded,
    "split": _split,
    "unbind": lambda x, dim=0: jnp.unstack(x, axis=dim),
    "repeat": jnp.tile,
    "clamp": _clamped,
    "max": _largest,
    "gru": gru,
    "bmm": jnp.matmul,
    "baddbmm": lambda bias, a, b: a @ b + bias,
    "_safe_softmax": _safe_softmax,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "zeros_like": lambda x, dtype=None, **_: _converted(jnp.zeros_like(x), dtype),
    "masked_fill": _filled,
    "masked_fill_": _filled,
    "where": jnp.where,
    "binary_cross_entropy": _probability_loss,
    "huber_loss": _huber_loss,
    "smooth_l1_loss": lambda a, b, reduction=MEAN, beta=1.0: _huber_loss(a, b, reduction, beta) / beta,
    "softplus": lambda x, beta=1, limit=20: jnp.where(beta * x > limit, x, jax.nn.softplus(beta * x) / beta),
    "_prelu_kernel": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "abs": lambda x: x * jnp.sign(x),  # whose slope at zero is zero, as PyTorch's is
    "log": jnp.log,
    "sqrt": jnp.sqrt,
    "rsub": lambda a, b: b - a,
    "rsqrt": jax.lax.rsqrt,
    "bitwise_not": operator.invert,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
"""Those of a module whose local steps alone are compiled."""
