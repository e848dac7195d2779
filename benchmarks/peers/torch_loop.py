"""FedAvg as a plain hand-written PyTorch loop, one client after another."""

import torch
import torch_models
import workloads


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    w = workloads.WORKLOADS[args.workload]

    net = torch_models.Net(w)
    local = [p.detach() for p in torch_models.trainable(net)]  # shares the model's memory
    watch = workloads.Stopwatch("torch-loop", w)
    for round_ in range(w.rounds):
        start = [p.clone() for p in local]
        mean = [torch.zeros_like(p) for p in local]
        for client in workloads.cohort(w, round_):
            torch_models.train_client(w, net, client)
            for p, m, s in zip(local, mean, start, strict=True):
                m.add_(p, alpha=1 / w.per_round)
                p.copy_(s)
        for p, m in zip(local, mean, strict=True):
            p.copy_(m)
        local[-1].cpu()  # which waits for a GPU
        watch.end_of_round()

    losses = (torch_models.probe_loss(w, n) for n in (torch_models.Net(w), net))
    watch.report(*losses, threads=args.threads)


if __name__ == "__main__":
    main()
