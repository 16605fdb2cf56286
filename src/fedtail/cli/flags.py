"""What the commands that train share: their flags, declared once, and their answer to Ctrl-C."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from fedtail.config.presets import PRESETS

#: Each help panel's flags, as name: (placeholder, help). All values reach validation as text.
#: A flag with no placeholder takes no value.
_PANELS: dict[str, dict[str, tuple[str | None, str]]] = {
    "Data": {
        "preset": ("NAME", f"One of {', '.join(PRESETS)}. With no --data either, digits."),
        "data": (
            "SOURCE",
            "A table, folder, zip or .npz; or a name, such as cifar10 or owner/set.",
        ),
        "label": ("COLUMN", "The column to predict, or columns of 0 and 1: A,B,C or 'dx_*'."),
        "label_separator": ("MARK", "What joins a row's several labels in one column, such as |."),
        "client_column": ("COLUMN", "The column that says which client holds each row."),
        "group_column": (
            "COLUMN",
            "Rows that share it stay on one side. A patient id by default; or none.",
        ),
        "ignore": ("COLUMNS", "Columns to leave out, joined by commas."),
        "text": ("COLUMN", "Free text to learn from. It can be repeated."),
        "text_model": ("NAME", "A sentence encoder on Hugging Face, or its folder."),
        "class_names": (
            "FILE",
            "A table of class and description, for an image-text backbone or a text encoder.",
        ),
        "test_data": ("SOURCE", "Test on this, and train on all of --data."),
        "test_client": ("NAMES", "Hold out these whole sites for testing."),
        "validation": ("SHARE", "The share of training samples to hold out for validation."),
        "folds": (
            "K|sites",
            "Score every sample out of fold, and fit the saved model on all. With sites, leave "
            "each site out in turn.",
        ),
        "subgroup": ("COLUMN", "Also score by its values or ranges. It can be repeated."),
        "split_file": ("FILE", "Take each sample's client and side from a split.csv."),
        "tail": ("CLASSES", "Names joined by commas; few (by counts, the default); or estimate."),
    },
    "Partition": {
        "clients": ("N", "How many clients to simulate."),
        "imbalance": ("IF", "Cut the classes to a long tail with this largest-to-smallest ratio."),
        "local_imbalance": ("IF", "Give each client its own long tail (Type 3)."),
        "alpha": ("A", "Dirichlet concentration (Type 2), or iid (Type 1)."),
    },
    "Training": {
        "method": ("PARTS", "Parts joined by +, such as crepa+ci. See `fedtail methods`."),
        "model": (
            "NAME",
            "linear, mlp, cnn, resnet8, resnet18, resnet34, resnet1d; package.module:factory; "
            "or a pretrained backbone, such as facebook/dinov2-small.",
        ),
        "rounds": ("N", "Rounds of training."),
        "participation": ("SHARE", "The share of clients that train in each round."),
        "epochs": ("N", "Local epochs in each round."),
        "batch_size": ("N", "Samples in each local step."),
        "lr": ("RATE", "The clients' learning rate."),
        "lr_schedule": ("NAME", "constant, cosine or step."),
        "momentum": ("M", "The clients' SGD momentum."),
        "weight_decay": ("W", "The clients' weight decay."),
        "seed": ("N", "The seed, or the first of --seeds."),
    },
    "Privacy": {
        "secure": (
            None,
            "Mask what each site sends, so that the server learns only totals. "
            "A deployment does so unless it has --no-secure.",
        ),
        "epsilon": ("E", "Differential privacy for direct, by record or by --group-column."),
        "delta": ("D", "The δ that goes with --epsilon; 1e-5."),
        "schema": ("FILE", "For --epsilon: the classes, columns and ranges. See `fedtail schema`."),
    },
    "Running": {
        "runtime": ("NAME", "auto, general or batched."),
        "workers": ("N", "Processes to use. Results do not depend on it."),
        "device": ("NAME", "auto, cpu, cuda or mps."),
        "eval_every": ("N", "Rounds between scorings. The last nine are always scored."),
        "audit_every": ("N", "Rounds between audits of each client's exact effect on the tail."),
        "out": ("DIR", "Where to write. By default, a folder under runs/."),
        "set": ("KEY=VALUE", "Any other option, such as --set crepa.beta=0.5."),
    },
}

_SIMULATING = ("runtime", "workers", "audit_every")
#: Flags that a command's help leaves out. It still takes them, so that the flags of a run can be
#: pasted, and it says why if it has to refuse one.
_NOT_OF_THE_DATA = {*_PANELS["Training"], *_PANELS["Privacy"], *_PANELS["Running"], "tail"}
_UNLISTED = {
    "partition": _NOT_OF_THE_DATA - {"seed", "out", "set"},
    "schema": {name for flags in _PANELS.values() for name in flags}
    - {"data", "label", "client_column", "group_column", "ignore", "out", "set"},
    "local": {*_SIMULATING},
    "init": {*_SIMULATING, *_PANELS["Partition"], "device", "split_file", "test_data"},
}

ConfigFile = Annotated[
    str | None,
    typer.Argument(metavar="[CONFIG.toml]", help="Options in a file. Flags override it."),
]
Command = Callable[..., None]


def with_shared_flags(command: Command) -> Command:
    """Return the command with the shared flags, which it receives as one `options` dict."""
    unlisted = _UNLISTED.get(command.__name__, ())
    declared = inspect.signature(command).parameters
    specific = [parameter for name, parameter in declared.items() if name != "options"]
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                list[str] | None if metavar else bool | None,
                typer.Option(
                    _spelling(name, takes_value=metavar is not None),
                    metavar=metavar,
                    help=text,
                    rich_help_panel=panel,
                    hidden=name in unlisted,
                ),
            ],
        )
        for panel, flags in _PANELS.items()
        for name, (metavar, text) in flags.items()
    ]

    def wrapper(**given: Any) -> None:
        from fedtail.config.options import from_flags  # Help does not wait for pydantic.

        flags = {parameter.name: given.pop(parameter.name) for parameter in shared}
        flags |= {name: [str(on).lower()] for name, on in flags.items() if isinstance(on, bool)}
        settings = flags.pop("set") or []
        command(options=from_flags(flags, settings), **given)

    parameters = [*specific, *shared]
    wrapper.__name__ = command.__name__
    wrapper.__doc__ = command.__doc__
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _spelling(name: str, takes_value: bool) -> str:
    """Return a flag as typer declares it. A switch has an opposite."""
    flag = name.replace("_", "-")
    return f"--{flag}" if takes_value else f"--{flag}/--no-{flag}"


@contextmanager
def resumable() -> Iterator[None]:
    """Answer Ctrl-C by saying how to resume, and exit with 130."""
    try:
        yield
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        raise typer.Exit(130) from None
