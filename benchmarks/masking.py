"""One secure sum of a model over ten sites, beside Flower's SecAgg+, with all parties in this process.

python -m benchmarks.masking

Both mask between all pairs of sites. The time runs from the sites' arrays to the server's total.
"""

import copy
import functools
import logging
import time

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import fedkeel.deploy.flower  # noqa: F401  It switches off Flower's telemetry.
from fedkeel.exchange import wire
from fedkeel.privacy.limits import Limits
from fedkeel.privacy.masks import Keys
from fedkeel.privacy.roster import Member
from fedkeel.privacy.shares import Share, from_share, to_share

SITES, VALUES, REPEATS = 10, 1_000_000, 5


def ours(models):
    """A function that gives the mean, the bytes that each site sent, and the trips."""
    sites, members = [Keys(str(site)) for site in range(len(models))], {}
    for keys in sites:
        identity = Ed25519PrivateKey.generate()
        public = identity.public_key().public_bytes_raw().hex()
        members[keys.name] = Member(keys.name, (), public, keys.public, Limits()).signed(identity)
        keys.members = members
    steps = from_share(functools.reduce(Share.plus, (to_share(model, steps=[]) for model in models))).steps

    def mean():
        sent = [
            wire.encode(keys.masked(to_share(model, steps=steps), members, keys.last_number + 1, b"request"))
            for keys, model in zip(sites, models, strict=True)
        ]
        total = from_share(functools.reduce(Share.plus, map(wire.decode, sent)), steps).value
        return total / len(models), len(sent[0]), 1

    return mean


def flowers(models):
    from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
    from flwr.client.mod import secaggplus_mod
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
    from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key
    from flwr.compat.common.recorddict_compat import fitres_to_recorddict
    from flwr.server import LegacyContext
    from flwr.server.compat.grid_client_proxy import GridClientProxy
    from flwr.server.workflow import SecAggPlusWorkflow, constant
    from flwr.supercore.task_identity import TaskIdentity

    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    nodes = {10 + site: Context(1, 10 + site, {}, RecordDict(), {}) for site in range(len(models))}

    def train(message, context):
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([models[context.node_id - 10]]), 1, {})
        return Message(fitres_to_recorddict(result, False), reply_to=message)

    class Grid:
        def send_and_receive(self, messages, timeout):
            replies = [
                secaggplus_mod(copy.deepcopy(m), nodes[m.metadata.dst_node_id], train) for m in messages
            ]
            self.trips += 1
            self.sent += sum(map(len, replies[0].content[RECORD_KEY_CONFIGS].get(Key.MASKED_PARAMETERS, ())))
            return replies

    grid, server = Grid(), LegacyContext(Context(1, 1, {}, RecordDict(), {}))
    for node in nodes:
        server.client_manager.register(GridClientProxy(node, grid, 1))
    server.state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})

    def mean():
        grid.trips = grid.sent = 0
        server.state[constant.MAIN_PARAMS_RECORD] = ArrayRecord([np.zeros(1)])  # nothing is sent down
        SecAggPlusWorkflow(len(models), 0.6, max_weight=1)(grid, server)
        return server.state[constant.MAIN_PARAMS_RECORD].to_numpy_ndarrays()[0], grid.sent, grid.trips

    return mean


def main():
    models = list(np.random.default_rng(0).normal(size=(SITES, VALUES)).astype(np.float32))
    exact, sums = np.mean(models, axis=0, dtype=float), {"fedkeel": ours(models), "SecAgg+": flowers(models)}
    seconds, found = {name: [] for name in sums}, {}
    for _ in range(REPEATS):
        for name, mean in sums.items():
            began = time.perf_counter()
            found[name] = mean()
            seconds[name].append(time.perf_counter() - began)
    for name, (mean, sent, trips) in found.items():
        print(
            f"{name}: {np.median(seconds[name]):.3f} s, {sent / VALUES:.2f} bytes a value, {trips} trips, "
            f"error {np.abs(mean - exact).max():.1e}"
        )
    print(f"{np.median(seconds['SecAgg+']) / np.median(seconds['fedkeel']):.1f}× as fast")


if __name__ == "__main__":
    main()
