"""An attack on the private fit: can its sums tell whether one planted row is in the table?

    python -m studies.private_fit_audit [RUNS]

The attack knows every other row, and sees each noisy sum. Its score is their likelihood ratio.
"""

import contextlib
import sys
from unittest import mock

import numpy as np
import pandas as pd

import fedkeel as fk
from fedkeel.engines.federation import LocalFederation
from fedkeel.privacy.budget import Charge
from fedkeel.tables.private import newton, sums
from fedkeel.tables.private.bounds import Bounds
from fedkeel.tables.private.fit import public_design
from fedkeel.tables.private.rows import BoundedRows
from fedkeel.tables.private.spending import Spending
from fedkeel.tables.site.source import open_node
from fedkeel.tables.study import Study
from studies.audit import across_runs

PRIVACY = fk.Privacy(epsilon=2, delta=1e-5)
BOUNDS = {"x": (-30.0, 30.0), "y": [0, 1]}


def unclipped(loss, rows, step):
    """The step's sums with every row at full weight."""
    wide = 1e6
    return (
        STEP_SUMS(loss, rows, step._replace(gradient=step.gradient * wide, hessian=step.hessian * wide))
        * wide
    )


STEP_SUMS, NOISE = sums.step_sums, Charge.noise
VERSIONS = {
    "as it is": contextlib.nullcontext,
    "without clipping": lambda: mock.patch.object(sums, "step_sums", unclipped),
    "with a tenth of the noise": lambda: mock.patch.object(
        Charge, "noise", property(lambda c: NOISE.fget(c) / 10)
    ),
}


def found_epsilon(version, runs, rows=400):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=rows + 1)})
    table["y"] = 1 * (rng.logistic(size=rows + 1) < table.x / 4)
    table.loc[rows] = [30, 0]  # as far out, and as surprising, as the bounds allow
    design, bounds, public = public_design(Study.of("y ~ x"), Bounds.of(BOUNDS))
    nodes = [open_node(each)["data"] for each in (table[:rows], table)]
    neighbours = [
        sums.model_rows(design, BoundedRows.of_node(each.node, design.study, bounds)) for each in nodes
    ]
    survey = newton.survey_of(public)

    def score(planted, seed):
        spending, ratio = Spending(LocalFederation({"data": nodes[planted]}), PRIVACY, seed), 0.0

        def ask(message, share):
            nonlocal ratio
            task = sums.PrivateFit(design.json, bounds.json, spending.charge(share))
            first = message is survey
            seen, noise = spending.ask(task.client_size if first else task.client_step, task.charge, message)
            without, within = (
                sums.survey_sums(each, survey)
                if first
                else sums.step_sums(design.family.row_loss, each, message)
                for each in neighbours
            )
            ratio += (np.sum((seen - without) ** 2) - np.sum((seen - within) ** 2)) / noise**2
            return seen, noise

        size = newton.size_of(*ask(survey, newton.COUNT_SHARE), survey, len(design.columns))
        newton.estimate(ask, design.family, public, size, True)
        return ratio

    with VERSIONS[version]():
        scores = [[score(planted, 2 * run + planted) for run in range(runs)] for planted in (1, 0)]
    return across_runs(*scores, PRIVACY.delta)


if __name__ == "__main__":
    for version in VERSIONS:
        found = found_epsilon(version, int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
        print(f"{version}: ε is at least {found:.2f}, and {PRIVACY.epsilon} is stated")
