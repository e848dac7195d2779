"""PyTorch modules as problems. Only this file can be imported without PyTorch."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fedkeel.problems.problem import Problem


def from_torch(
    module: Any,
    loss: Callable[[Any, Any], Any] | None,
    clients: Sequence[Any] | Mapping[Any, Any],
    weights: Sequence[Any] | Mapping[Any, Any] | None = None,
    *,
    collate: Callable[[list[Any]], Any] | None = None,
    device: Any = None,
    compile: bool = True,
    personal: Iterable[str] | None = None,
) -> Problem:
    """Train a copy of `module` across clients. `result.module` is the trained copy.

    Args:
        loss: `loss(output, target)`, the mean over a batch; None for the module's own `.loss`.
        clients: a list, or a name → value dict, of `(inputs, targets)`, of dicts of tensors, or of
            `Dataset`s or `DataLoader`s of such rows. `inputs` is a tensor, or a dict or tuple of tensors.
        weights: one number per client; by default, what the loss divides by: its rows, or the sum of
            its targets' class weights.
        collate: makes a batch of a list of rows, as a `DataLoader`'s `collate_fn` does.
        device: where PyTorch computes; by default, where the module is.
        compile: run a small module of plain layers on the compiled engine, if it is seen to give
            PyTorch's own loss and gradient there. With False, PyTorch computes everything.
        personal: patterns of names in the `state_dict`, such as "head.*", for the parameters and buffers
            that stay with each client. `result.module_for(client)` is then that client's whole model.
    """
    if importlib.util.find_spec("torch") is None:
        raise ImportError("fk.from_torch needs PyTorch: pip install 'fedkeel[torch]'")
    from fedkeel.problems.pytorch.problem import TorchProblem

    problem = TorchProblem(module, loss, clients, weights, device, compile, collate)
    problem.keep_personal(personal)
    return problem
