"""A batch that is used twice, as sharpness-aware minimisation needs."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest

import fedkeel as fk


class Seen(NamedTuple):
    first: Annotated[Any, fk.MEAN]
    second: Annotated[Any, fk.MEAN]
    again: Annotated[Any, fk.MEAN]


@dataclass(frozen=True)
class Twice(fk.Method):
    reuses: bool

    def client(self, site, memory, x):
        def body(carry):
            if self.reuses:
                one, other = site.batch(3), site.batch(3)
                losses = [site.loss(x, batch=batch) for batch in (one, other, one)]
            else:
                losses = [site.loss(x, 3), site.loss(x, 3), 0.0 * site.loss(x)]
            return carry[0] + 1, Seen(*(total + new for total, new in zip(carry[1], losses, strict=True)))

        return site.loop(lambda carry: carry[0] < 2, body, (0, Seen(0.0, 0.0, 0.0)))[1], None

    def round(self, clients, state):
        return state, clients.exchange(self.client, state.model)._asdict()


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_a_drawn_batch_is_the_next_of_the_stream_however_often_it_is_used(engine):
    problem = fk.glm([(np.ones((40, 1)), np.arange(40.0))], "gaussian")
    kept, fresh = (fk.run(problem, Twice(reuses), 1, engine=engine).rows[1] for reuses in (True, False))
    assert kept["first"] == kept["again"] == fresh["first"] != kept["second"] == fresh["second"]
    assert kept["gradient_evaluations"] == 2 * 3 * 3
