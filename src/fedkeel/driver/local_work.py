"""What the settings of any method, a user's included, say about its local steps."""

import math

from fedkeel.methods.base import Method
from fedkeel.problems.problem import Problem


def most_steps(method: Method, problem: Problem) -> int:
    """K; where it differs between clients, the largest."""
    if not (epochs := getattr(method, "local_epochs", None)):
        return getattr(method, "local_steps", None) or 1
    batch_size = getattr(method, "batch_size", None)
    return epochs * (math.ceil(problem.rows.max() / batch_size) if batch_size else 1)


def added_curvature(method: Method) -> float:
    """That of a proximal term and of weight decay, which a local step meets on top of the loss's own."""
    return float(sum(getattr(method, name, None) or 0 for name in ("mu", "weight_decay")))
