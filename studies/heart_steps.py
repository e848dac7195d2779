"""A fixed step against one that shrinks with K, for lagged SCAFFOLD, in exchanges and in gradients.

python -m studies.heart_steps DATA/heart
"""

import pandas as pd

import fedkeel as fk
from fedkeel.report.plots import style
from studies.heart import command

LOCAL_STEPS = [1, 2, 4, 8, 16, 32, 64, 128]
RULES = {"fixed": "fixed: η = 1/L", "shrinking": "shrinking: η = min(1/L, 1/(3√2 Kδ))"}
ROUNDS, GAP = 1500, 1e-8


def measure(clients):
    """What it costs to bring the loss within GAP of its minimum and keep it there; NaN where that fails."""
    problem = fk.glm(clients)
    lowest = fk.run(problem, fk.Newton(), progress=False).history["loss"].min()
    methods = {
        (rule, count): fk.Scaffold(
            step=fk.step_rule(problem, count, rule), local_steps=count, controls="lagged"
        )
        for rule in RULES
        for count in LOCAL_STEPS
    }
    comparison = fk.compare(problem, methods, ROUNDS, tol=1e-7, baselines=False)
    costs = comparison.to_reach(lowest + GAP).set_index("method")
    table = comparison.table[["method", "step", "status"]].join(
        costs[["exchanges", "gradient_evaluations"]], "method"
    )
    table["radius"] = [fk.stability(problem, method).radius for method in methods.values()]
    return table.drop(columns="method").set_index(pd.MultiIndex.from_tuples(methods, names=["rule", "K"]))


@style.styled
def plot(table):
    figure, axes = style.panels(3, 3, 3.4)
    titles = {
        "exchanges": "Exchanges to a gap of 10⁻⁸",
        "gradient_evaluations": "Gradient evaluations to it",
        "radius": "Radius of a round",
    }
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        lines = [panel.plot(table.loc[rule, column], "o-")[0] for rule in RULES]
        style.log_scale(panel, "x")
        panel.set(title=title, xlabel="local steps K", xticks=LOCAL_STEPS)
    for panel in axes[:2]:
        style.log_scale(panel)
    axes[2].axhline(1, color=style.GREY, linewidth=0.9, linestyle="--")
    style.legend_below(figure, zip(lines, RULES.values(), strict=True))
    return figure


if __name__ == "__main__":
    command(__doc__, measure, plot, "heart-steps.png")
