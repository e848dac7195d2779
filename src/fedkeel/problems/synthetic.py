"""Synthetic(α, β), the benchmark of Li et al. (2020), "Federated Optimization in Heterogeneous Networks"."""

import numpy as np

from fedkeel.values import check_count, check_number

FEATURES, CLASSES, TRAINING_SHARE = 60, 10, 0.9

Client = tuple[np.ndarray, np.ndarray]


def synthetic(
    alpha: float = 1.0, beta: float = 1.0, *, clients: int = 30, iid: bool = False, seed: int = 0
) -> tuple[list[Client], list[Client]]:
    """The training and test clients, each `(X, y)` with 60 float32 features and a label among 10.

    Args:
        alpha: the standard deviation of the mean of a client's true weights. As published, that mean shifts
            all ten scores alike, so it changes no label.
        beta: the standard deviation of the mean of a client's feature means.
        iid: one true model and one distribution of rows for all. Synthetic(0, 0) is not IID.
    """
    check_number("alpha", alpha, zero=True)
    check_number("beta", beta, zero=True)
    check_count("clients", clients)
    check_count("seed", seed, least=0)
    generator = np.random.default_rng(seed)
    spreads = np.arange(1, FEATURES + 1) ** -0.6
    shared = generator.normal(size=(FEATURES + 1, CLASSES))
    train, test = [], []
    for rows in generator.lognormal(4, 2, clients).astype(int) + 50:
        truth = shared if iid else generator.normal(generator.normal(0, alpha), 1, shared.shape)
        centre = np.zeros(FEATURES) if iid else generator.normal(generator.normal(0, beta), 1, FEATURES)
        features = generator.normal(centre, spreads, (rows, FEATURES))
        labels = (features @ truth[:-1] + truth[-1]).argmax(axis=1)
        features, cut = features.astype(np.float32), int(TRAINING_SHARE * rows)
        train.append((features[:cut], labels[:cut]))
        test.append((features[cut:], labels[cut:]))
    return train, test
