"""FedAvg in pfl's SimulatedBackend, with PyTorch.

pfl's multi-process mode: torchrun --nproc-per-node 2 apple_pfl.py W1 --threads 1
(first_round_s then counts from the worker's start, not from torchrun's).
"""

import torch
import torch_models
import workloads
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops import get_ops
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel


class Net(torch_models.Net):
    def metrics(self, x, y):
        # pfl always evaluates in round 0. It has no switch for that, so make it free.
        return {"rows": Weighted.from_unweighted(len(y))}


class EndOfRound(TrainingProcessCallback):
    def __init__(self, watch):
        self.watch = watch

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.watch.end_of_round()
        return False, Metrics()


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    w = workloads.WORKLOADS[args.workload]

    net = Net(w)
    model = PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0))
    users = [Dataset([x, y]) for x, y in zip(*torch_models.data(w), strict=True)]
    schedule = (client for r in range(w.rounds) for client in workloads.cohort(w, r))
    federation = FederatedDataset(users.__getitem__, lambda: next(schedule))

    # local_num_steps stops at the end of one epoch, so longer runs are given in epochs.
    epochs = w.steps * w.batch // w.rows
    train = NNTrainHyperParams(
        local_num_epochs=epochs or None,
        local_num_steps=None if epochs else w.steps,
        local_batch_size=w.batch,
        local_learning_rate=w.lr,
    )
    watch = workloads.Stopwatch("pfl", w)
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=w.rounds,
            evaluation_frequency=w.rounds + 1,
            train_cohort_size=w.per_round,
            val_cohort_size=0,
        ),
        SimulatedBackend(training_data=federation, val_data=None),
        model,
        train,
        NNEvalHyperParams(local_batch_size=w.batch),
        callbacks=[EndOfRound(watch)],
        send_metrics_to_platform=False,
    )

    workers = get_ops().distributed
    if workers.global_rank == 0:
        losses = (torch_models.probe_loss(w, n) for n in (Net(w), net))
        watch.report(*losses, threads=args.threads, processes=workers.world_size)
    if workers.world_size > 1:  # a worker may abort as it ends, which must not cut the report short
        torch.distributed.barrier()


if __name__ == "__main__":
    main()
