"""What a module returns: a tensor, or a Hugging Face `ModelOutput` with logits and perhaps a loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from fedkeel.errors import InputError
from fedkeel.problems.pytorch.operators import IGNORED_CLASS

HALVES = (torch.bfloat16, torch.float16)


def own_loss(output: Any, targets: Any) -> torch.Tensor:
    """The loss that the module has computed itself."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = getattr(output, "loss", output[0] if isinstance(output, tuple) else output)
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        raise InputError("loss is None, but the module returns no loss; give it `labels`, or give a loss")
    return loss


def is_pytorchs(loss: Callable[..., Any]) -> bool:
    """Such a loss takes tensors alone, so it is given a `ModelOutput`'s logits."""
    return getattr(getattr(loss, "func", loss), "__module__", "") in (
        nn.functional.__name__,
        "torch.nn.modules.loss",
    )


def logits(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def widened(output: Any) -> Any:
    """With float32 in place of 16-bit numbers, as a loss has them under autocast."""
    return tree_map(lambda v: v.float() if isinstance(v, torch.Tensor) and v.dtype in HALVES else v, output)


def joined(parts: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Several batches' (output, targets) as one. Shorter rows are padded, and their labels are ignored."""

    def column(*tensors: Any) -> torch.Tensor | None:
        if not isinstance(tensors[0], torch.Tensor):
            return None  # such as a language model's cache
        rows = torch.atleast_1d(list(tensors))
        widths = [max(sizes) for sizes in zip(*(part.shape[1:] for part in rows), strict=True)]
        return torch.cat([_padded(part, widths) for part in rows])

    # PyTorch's own trees, since models return its registered containers.
    return tree_map(column, *parts)


def _padded(part: torch.Tensor, widths: list[int]) -> torch.Tensor:
    after = [width - own for width, own in zip(widths, part.shape[1:], strict=True)]
    fill = IGNORED_CLASS if part.dtype in (torch.int32, torch.int64) else 0
    return (
        nn.functional.pad(part, [n for more in after[::-1] for n in (0, more)], value=fill)
        if any(after)
        else part
    )
