"""The `fedkeel` command: argument parsing and printing only."""

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from fedkeel.deploy.interrupts import heeding_ctrl_c
from fedkeel.errors import InputError

# A command is imported only when it runs, so that `--help` needs neither JAX nor pandas.
# Each returns its exit status, or None for 0.
COMMANDS = {
    "fit": ("fedkeel.cli.fit:fit", "Fit the pooled model to the sites' tables without pooling them."),
    "compare": ("fedkeel.cli.compare:compare", "Tune methods and compare them at equal budgets."),
    "train": ("fedkeel.cli.train:train", "Train a PyTorch or JAX model across clients."),
    "predict": ("fedkeel.cli.predict:predict", "Add a saved model's predictions to the rows of a file."),
    "contrast": ("fedkeel.cli.contrast:contrast", "Compare two kinds of patient under a saved model."),
    "validate": ("fedkeel.cli.validate:validate", "Score a saved model at other sites."),
    "stability": ("fedkeel.cli.stability:stability", "Say whether a method's settings are stable."),
    "demo": ("fedkeel.cli.demo:demo", "See drift, instability and a fit across synthetic hospitals."),
    "describe": ("fedkeel.cli.describe:describe", "Print a baseline table by site or by any column."),
    "federation": ("fedkeel.cli.federation:federation", "Create and start a federation of real sites."),
    "join": ("fedkeel.cli.join:join", "Take part in a federation as a site."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a console that lacks a letter must not end the command
            stream.reconfigure(errors="backslashreplace")
    app = App(
        name="fedkeel",
        help="Federated optimisation that knows when it is stable.",
        result_action="return_value",
    )
    for order, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(target, name=name, help=summary, sort_key=order)
    try:
        with heeding_ctrl_c():
            return app(arguments, exit_on_error=False) or 0
    except CycloptsError:  # cyclopts has printed the cause
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, OSError) as error:
        print(f"fedkeel: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
