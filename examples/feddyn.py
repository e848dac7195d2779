"""FedDyn (Acar et al., 2021) with public names only, on a PyTorch module."""

from collections import namedtuple
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch

import fedkeel as fk

State = namedtuple("State", "model dual")


class Reply(NamedTuple):
    end: Annotated[fk.Vector, fk.MEAN]
    pull: Annotated[fk.Vector, fk.SUM]


@dataclass(frozen=True, kw_only=True)
class FedDyn(fk.LocalMethod):
    alpha: float = 0.1

    def memory(self, model):
        return model.zeros()

    def start(self, clients, model):
        return State(model, model.zeros())

    def client(self, site, dual, x, step):
        y = self.descend(site, x, step, offset=-dual, prox=self.alpha).end
        return Reply(y, self.alpha * (x - y)), dual + self.alpha * (x - y)

    def round(self, clients, state):
        reply = clients.exchange(self.client, state.model, self.scheduled_step(clients))
        dual = state.dual + reply.pull
        return State(reply.end - dual / self.alpha, dual), {}


if __name__ == "__main__":
    torch.manual_seed(0)
    clients = [(torch.randn(50, 3) + shift, torch.randn(50, 1) + shift**2) for shift in (-1, 0, 2)]
    problem = fk.from_torch(torch.nn.Linear(3, 1), torch.nn.MSELoss(), clients)
    method = FedDyn(step=0.03, local_steps=20, alpha=1.0)
    result = fk.run(problem, method, rounds=60)
    verdict = fk.stability(problem, method, at=result)
    comparison = fk.compare(problem, [method, fk.FedAvg(step=0.03, local_steps=20)], rounds=60)
    print(result, verdict, comparison, sep="\n\n")
