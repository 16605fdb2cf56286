"""`fedtail example`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedtail.cli.flags import resumable


def example(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the tables and the run.")
    ] = Path("fedtail-example"),
) -> None:
    """Train on invented patients at five hospitals, offline, and write a report. Start here."""
    from fedtail.api import training
    from fedtail.cli import messages, output
    from fedtail.data.example import NEW_PATIENTS_FILE, PATIENTS, PATIENTS_FILE, write_example

    out = out.expanduser()
    write_example(out)
    patients = str(out / PATIENTS_FILE)
    new_patients = str(out / NEW_PATIENTS_FILE)
    run = str(out / "run")
    data = ["--data", patients, "--label", "outcome", "--client-column", "hospital"]
    messages.say(f"{patients} holds {PATIENTS:,} invented patients at five hospitals.")
    messages.say("A model will learn who recovers, is readmitted or dies within 30 days.")
    messages.say("Each hospital contributes only sums over its patients. This is the command:")
    _show_command("run", *data, "--out", run)

    options = {"data": patients, "label": "outcome", "client_column": "hospital", "out": run}
    with resumable():
        output.result(training.do_run(None, options, tensorboard=None))

    messages.say("\nOpen the report in a browser. Then try the model on new patients:")
    _show_command("predict", run, new_patients, "--out", str(out / "risks.csv"))
    messages.say("Or see how well it would work at a hospital that took no part in training:")
    _show_command("run", *data, "--folds", "sites", "--out", str(out / "by-site"))
    messages.say("The tutorial, docs/tutorial.md, goes on from here to your own table.")


def _show_command(*arguments: str) -> None:
    """Print a command on a line of its own, quoted so that it can be pasted into a shell."""
    from fedtail.cli import messages

    messages.say(f"\n  fedtail {shlex.join(arguments)}\n", "bold")
