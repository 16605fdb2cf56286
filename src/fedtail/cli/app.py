"""The `fedtail` command."""

import io
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from fedtail.cli import deploy_commands, example_command, model_commands
from fedtail.cli.flags import ConfigFile, resumable, with_shared_flags
from fedtail.config.presets import shipped_experiments
from fedtail.errors import FedtailError, RunStoppedError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run or a comparison.")]
Logs = Annotated[Path | None, typer.Option(metavar="DIR", help="Log scores there for TensorBoard.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fedtail {version('fedtail')}")
        raise typer.Exit


@app.callback()
def _fedtail(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Federated learning on long-tailed data. Start with: fedtail example"""


app.command()(example_command.example)


@app.command()
@with_shared_flags
def run(options: dict[str, Any], config: ConfigFile = None, tensorboard: Logs = None) -> None:
    """Train one method with one seed. The same command resumes it."""
    from fedtail.api import training
    from fedtail.cli import output

    with resumable():
        output.result(training.do_run(config, options, tensorboard))


@app.command(epilog=f"In place of a file, name an experiment: {', '.join(shipped_experiments())}.")
@with_shared_flags
def compare(
    options: dict[str, Any],
    config: ConfigFile = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="N", help="How many seeds; 4 by default.")
    ] = None,
    select: Annotated[
        bool, typer.Option("--select", help="Pick each method's best settings on validation data.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and estimate the time.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Spread the runs over a Ray cluster, or `local`."),
    ] = None,
    ray_cpus: Annotated[
        str | None, typer.Option(metavar="N", help="CPUs for each run on Ray; 1.")
    ] = None,
    ray_gpus: Annotated[
        str | None, typer.Option(metavar="SHARE", help="GPUs for each run on Ray, such as 0.25.")
    ] = None,
    tensorboard: Logs = None,
) -> None:
    """Compare methods on paired partitions. A repeated option makes a grid."""
    from fedtail.api import previews, training
    from fedtail.cli import output

    flags = {"seeds": seeds, "ray": ray, "ray_cpus": ray_cpus, "ray_gpus": ray_gpus}
    options |= {name: value for name, value in flags.items() if value}
    if select:
        options["select"] = True
    if dry_run:
        output.tables([previews.dry_run(config, options)])
        return
    with resumable():
        result = training.do_comparison(config, options, tensorboard)
    output.result(result)
    failed = sum(run.status == "failed" for run in result._comparison.runs)
    if failed:
        raise RunStoppedError(f"{failed} of the runs failed. The same command tries them again.")


@app.command()
@with_shared_flags
def partition(
    options: dict[str, Any],
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every count as JSON.")] = False,
) -> None:
    """Check the data and its split, without training. --out saves it for --split-file."""
    from fedtail.api import previews
    from fedtail.cli import messages, output
    from fedtail.report.tables.run_tables import partition_sentence, partition_tables

    described, notices = previews.partition(config, options)
    messages.notices(notices)
    if as_json:
        print(json.dumps(described))
    else:
        messages.say(partition_sentence(described) + "\n")
        output.tables(partition_tables(described))


@app.command()
@with_shared_flags
def schema(options: dict[str, Any], config: ConfigFile = None) -> None:
    """Draft the classes, columns and ranges that --epsilon needs, for people to review."""
    from fedtail.api import previews
    from fedtail.cli import messages

    path = previews.draft_schema(config, options)
    messages.say(
        f"Wrote {path}. It comes from the data, so review it before giving it to --schema."
    )


@app.command()
def report(folder: Folder) -> None:
    """Rebuild report.html, and write figures, tables and a draft of the methods for a paper."""
    from fedtail.api import training
    from fedtail.cli import messages, output
    from fedtail.store.run_folder import CHECKLIST, FIGURES, METHODS, TABLES

    result, notices = training.rebuild(folder)
    messages.notices(notices)
    output.result(result)
    for name, formats in ((FIGURES, "PDF, PNG"), (TABLES, "Markdown, LaTeX, CSV")):
        if (folder / name).is_dir():
            messages.say(f"{name.capitalize()} ({formats}): {folder / name}")
    for name, what in ((METHODS, "Draft of the methods"), (CHECKLIST, "TRIPOD+AI checklist")):
        if (folder / name).is_file():
            messages.say(f"{what}: {folder / name}")


@app.command()
def explain(
    folder: Folder,
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The run's data, if it has moved.")
    ] = None,
    trust_code: model_commands.Trust = False,
) -> None:
    """Show which clients and which inputs each class depends on."""
    from fedtail.api.explain import explain
    from fedtail.cli import output

    output.items(explain(folder, data, trust_code))


for _command in (
    model_commands.evaluate,
    model_commands.predict,
    model_commands.adapt,
    model_commands.export,
):
    app.command()(_command)
app.add_typer(deploy_commands.app, name="deploy")


@app.command()
def methods(
    names: Annotated[list[str] | None, typer.Argument(help="Parts to describe in full.")] = None,
) -> None:
    """List the parts, their options, and what each discloses."""
    from fedtail.cli import messages
    from fedtail.report.part_list import catalogue

    for style, line in catalogue(names or [], shutil.get_terminal_size().columns):
        messages.say(line, style)
    if not names:
        messages.say("Every client also sends its model, its size and a summary for scaling.")
        messages.say("Join parts with + and set options in place: crepa(objective=printed)+ci")


def main() -> None:
    """Run the command. A mistake exits with 2, a run that stopped with 1, and Ctrl-C with 130."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(prog_name="fedtail")
    except RunStoppedError as error:
        _fail(str(error), status=1)
    except FedtailError as error:
        _fail(str(error), status=2)
    except OSError as error:
        if error.errno is None:
            raise
        what = "the output" if error.filename is None else os.fsdecode(error.filename)
        _fail(f"Cannot use {what}: {error.strerror}.", status=2)


def _fail(message: str, status: int) -> NoReturn:
    """Print an error and exit. Control characters, which may come from users' files, become `?`."""
    shown = "".join(char if char.isprintable() or char == "\n" else "?" for char in message)
    print("Error:", shown, file=sys.stderr)
    sys.exit(status)
