"""`fedkeel demo`."""

import shlex
from fractions import Fraction
from pathlib import Path

import fedkeel as fk

ROUNDS = 8


def demo(*, out: Path = Path("fedkeel-demo")) -> None:
    """Show two stable clients that make an unstable server, then fit across synthetic hospitals.

    Args:
        out: The folder for the figure, the hospitals' CSV files and the report.
    """
    from fedkeel import report
    from fedkeel.tables.synthetic_hospitals import FORMULA, write_hospitals

    files = write_hospitals(out)
    _two_clients()
    report.plot_two_clients().savefig(figure := out / "two-clients.png", dpi=130)
    print(f"\nThe four panels of this example are in {figure}.")

    print("\n\n2. The pooled fit of four SYNTHETIC hospitals. No row describes a real person.\n")
    fit = fk.fit(FORMULA, files, by_site=True)
    print(fit.summary())
    print(f"\nThe report is {report.fit_report(fit, out / 'report.html')}. The files are yours to try:\n")
    model = f"{shlex.quote(str(out))}/*.csv --formula {shlex.quote(FORMULA)}"
    print(f"  fedkeel fit {model}")
    print(f"  fedkeel fit {model} --method fedavg --step 1 --local-steps 10")
    print(f"  fedkeel stability {model} --method scaffold --controls lagged --step 1 --local-steps 32")


def _two_clients() -> None:
    print("1. Two stable clients, one unstable server\n")
    print("The losses are x²/2 + 10x and 9x²/2 − 10x, so the pooled minimiser is 0. With a step of 1/9, each")
    print("client's own steps contract. This is lagged SCAFFOLD with K local steps, run in fractions.\n")
    problem = fk.quadratic([[[1]], [[9]]], [[10], [-10]])
    methods = {k: fk.Scaffold(step=Fraction(1, 9), local_steps=k, controls="lagged") for k in (1, 9)}
    print("round " + "".join(f"{number:>10}" for number in range(ROUNDS + 1)))
    for k, method in methods.items():
        models = fk.run(problem, method, ROUNDS, start=[1], keep_iterates=True, stop_early=False).iterates
        print(f"K = {k} " + "".join(f"{float(x[0]):>10.5f}" for x in models or ()))
    print()
    for k, method in methods.items():
        print(f"K = {k}: {fk.stability(problem, method).sentence}")
