"""What a user may ask of PyTorch that fedkeel cannot follow, and so refuses by name."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from fedkeel.errors import InputError


def check_modes(device: str = "cpu") -> None:
    """Such modes belong to one thread, and neither other threads nor a replay would follow them."""
    if torch.is_autocast_enabled(device):
        raise InputError(
            "fedkeel cannot train inside torch.autocast, which would keep its first cast of the weights; "
            "put the autocast inside the module's forward"
        )
    if torch.is_inference_mode_enabled():
        raise InputError("fedkeel cannot train inside torch.inference_mode; call it outside that block")


def check_hooks(module: nn.Module) -> None:
    """Gradients are taken without being accumulated in `.grad`, so a hook on that would never run."""
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter) and _hooks_accumulation(parameter):
            raise InputError(
                f"parameter {name} has a gradient-accumulation hook (register_post_accumulate_grad_hook or "
                "the like), which fedkeel cannot run; use its register_hook to change its gradient"
            )


def check_graph(nodes: Iterable[Node]) -> None:
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise InputError(
            "the module uses reentrant checkpointing, whose gradients only .backward() can take; "
            "give torch.utils.checkpoint use_reentrant=False"
        )


def _hooks_accumulation(parameter: nn.Parameter) -> bool:
    if parameter._post_accumulate_grad_hooks:
        return True
    with torch.enable_grad():
        node = get_gradient_edge(parameter).node
    # A node shows its hooks only through the handle of one more.
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))
