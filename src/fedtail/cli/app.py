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
from fedtail.cli.flags import RUNNING_PANEL, Command, ConfigFile, resumable, with_shared_flags
from fedtail.config.presets import shipped_experiments
from fedtail.errors import FedtailError, RunStoppedError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or a comparison.")]
Logs = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Log the scores there for TensorBoard.", rich_help_panel=RUNNING_PANEL
    ),
]
_RAY_PANEL = "On a Ray cluster"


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
    """Train one classifier across sites, such as hospitals, without pooling their data.

    It is made for long-tailed data, where the classes that matter most are rare.
    Start with: fedtail example
    """


@with_shared_flags
def run(options: dict[str, Any], config: ConfigFile = None, tensorboard: Logs = None) -> None:
    """Train a model, test it, and write its report.

    The sites are simulated on this machine. The default method is `direct`,
    which has nothing to tune. With --preset, a --model to train or a flag about
    SGD, it is `fedtail`. The same command resumes an interrupted run. Example:

        fedtail run --data patients.csv --label outcome --client-column hospital
    """
    from fedtail.api import training
    from fedtail.cli import output

    with resumable():
        output.result(training.do_run(config, options, tensorboard))


@with_shared_flags
def compare(
    options: dict[str, Any],
    config: ConfigFile = None,
    seeds: Annotated[
        str | None,
        typer.Option(metavar="N", help="How many seeds to run each method with. Default: 4."),
    ] = None,
    select: Annotated[
        bool, typer.Option("--select", help="Pick each method's best settings on validation data.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the runs and estimate their time.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Spread the runs over the cluster at this address, or `local`.",
            rich_help_panel=_RAY_PANEL,
        ),
    ] = None,
    ray_cpus: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="CPUs for each run. Default: 1.", rich_help_panel=_RAY_PANEL
        ),
    ] = None,
    ray_gpus: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE",
            help="The share of a GPU for each run, such as 0.25.",
            rich_help_panel=_RAY_PANEL,
        ),
    ] = None,
    tensorboard: Logs = None,
) -> None:
    """Compare methods on the same splits, over several seeds.

    Repeat a flag to try each of its values. The same command resumes, and skips
    the runs that have finished. For example:

        fedtail compare --method fedavg --method fedtail --lr 0.1 --lr 0.3
    """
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


@with_shared_flags
def partition(
    options: dict[str, Any],
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every count as JSON.")] = False,
) -> None:
    """Check the data, and count each class at each site, without training."""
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


@with_shared_flags
def schema(options: dict[str, Any], config: ConfigFile = None) -> None:
    """Draft the schema that differential privacy needs.

    It lists the classes, columns and ranges. The draft comes from the data, so
    review it before you give it to --schema.
    """
    from fedtail.api import previews
    from fedtail.cli import messages

    path = previews.draft_schema(config, options)
    messages.say(
        f"Wrote {path}. It comes from the data, so review it before giving it to --schema."
    )


def report(folder: Folder) -> None:
    """Rebuild the report, and write figures, tables and a methods section for a paper."""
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


def explain(
    folder: Folder,
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The run's data, if it has moved.")
    ] = None,
    trust_code: model_commands.Trust = False,
) -> None:
    """Show which sites and which inputs each class depends on."""
    from fedtail.api.explain import explain
    from fedtail.cli import output

    output.items(explain(folder, data, trust_code))


def methods(
    names: Annotated[list[str] | None, typer.Argument(help="Methods to describe in full.")] = None,
) -> None:
    """List the methods, with their options and what each makes a site send."""
    from fedtail.cli import messages
    from fedtail.report.part_list import catalogue

    for style, line in catalogue(names or [], shutil.get_terminal_size().columns):
        messages.say(line, style)
    if not names:
        messages.say("Every site also sends its size, sums for scaling, and any model it trains.")
        messages.say("Join parts with + and set options in place: crepa(objective=printed)+ci")


def _add_commands(task: str, *commands: Command) -> None:
    """Add commands, which the help lists together under their task."""
    experiments = f"CONFIG.toml may also name an experiment: {', '.join(shipped_experiments())}."
    for command in commands:
        epilog = experiments if command is compare else None
        app.command(rich_help_panel=task, epilog=epilog)(command)


_add_commands(
    "Train and validate", example_command.example, run, partition, explain, report, schema
)
_add_commands(
    "Use a model",
    model_commands.predict,
    model_commands.evaluate,
    model_commands.adapt,
    model_commands.export,
)
_add_commands("Compare methods", compare, methods)
app.add_typer(deploy_commands.app, name="deploy", rich_help_panel="Real sites")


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
