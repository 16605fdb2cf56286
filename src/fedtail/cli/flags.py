"""What the commands that train share: their flags, declared once, and their answer to Ctrl-C."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from fedtail.config.presets import PRESETS

_Flags = dict[str, tuple[str | None, str]]

# Each help panel's flags, as name: (placeholder, help). All values reach validation as text.
# A flag with no placeholder takes no value.
_DATA: _Flags = {
    "data": (
        "SOURCE",
        "A table, a folder, a zip or .npz file, or a data set's name, such as cifar10 or Hugging "
        "Face's owner/name.",
    ),
    "label": ("COLUMN", "The column to predict, or columns of 0 and 1: `A,B,C` or `'dx_*'`."),
    "client_column": ("COLUMN", "The column that names each row's site, such as its hospital."),
    "group_column": (
        "COLUMN",
        "The column that names each row's patient, whose rows then stay together in every split. "
        "By default a patient id is looked for. `none` treats all rows as independent.",
    ),
    "ignore": ("COLUMNS", "Columns to leave out, joined by commas."),
    "label_separator": ("MARK", "The character between a row's several labels, such as `;`."),
    "text": ("COLUMN", "A column of free text to learn from. Repeat it for more."),
    "text_model": ("NAME", "The sentence encoder for --text: a Hugging Face name, or a folder."),
}
_MODEL: _Flags = {
    "method": (
        "METHOD",
        "Such as direct, logistic, fedtail, fedavg or crepa+ci. See `fedtail methods`.",
    ),
    "model": (
        "NAME",
        "The network: linear, mlp, cnn, compact, resnet8, resnet18, resnet34 or resnet1d; your own "
        "as package.module:factory; or a pretrained backbone, such as facebook/dinov2-small.",
    ),
    "adapters": (
        None,
        "Fine-tune the pretrained backbone through low-rank adapters, so that only they and the "
        "head are trained and sent. Default: the backbone is frozen.",
    ),
    "class_names": (
        "FILE",
        "A CSV with the columns `class` and `description`, for a pretrained model that reads text. "
        "The descriptions help classes that have few samples.",
    ),
    "seed": ("N", "The random seed. Default: 0."),
    "out": ("DIR", "The folder for the results. Default: one under runs/."),
    "set": ("KEY=VALUE", "Any option that has no flag, such as `--set data.sheet=2024`."),
}
_VALIDATION: _Flags = {
    "folds": (
        "K|sites",
        "Cross-validate with K folds, or with `sites` leave each site out in turn. The saved model "
        "is fitted on all samples. Default: one test set, of a fifth of the samples.",
    ),
    "test_client": ("NAMES", "Hold out these whole sites as the test set, joined by commas."),
    "test_data": ("SOURCE", "Test on this data, and train on all of --data."),
    "subgroup": ("COLUMN", "Also give the scores by this column's values. Repeat it for more."),
    "validation": ("SHARE", "The share of training samples to hold out for validation."),
    "split_file": ("FILE", "Reuse the sites and the test set that a split.csv records."),
}
_PRIVACY: _Flags = {
    "secure": (
        None,
        "Secure aggregation: sites mask what they send, so the server learns only totals. "
        "Default: on in a deployment, and off in a simulation.",
    ),
    "epsilon": (
        "E",
        "Fit `direct` with differential privacy at this ε, for each patient if there is a patient "
        "column, and otherwise for each row.",
    ),
    "delta": ("D", "The δ that goes with --epsilon. Default: 1e-5."),
    "schema": (
        "FILE",
        "For --epsilon: the declared classes, columns and ranges. `fedtail schema` drafts it.",
    ),
}
_BENCHMARKS: _Flags = {
    "preset": (
        "NAME",
        f"A benchmark's data and settings: {', '.join(PRESETS)}. Default: digits, if there is no "
        "--data.",
    ),
    "clients": ("N", "Spread the samples over N simulated sites."),
    "imbalance": (
        "FACTOR",
        "Cut the classes to a long tail, whose largest class is FACTOR times its smallest.",
    ),
    "alpha": (
        "A",
        "The Dirichlet concentration that spreads each class over the sites. Smaller values make "
        "the sites differ more, and `iid` makes them alike.",
    ),
    "local_imbalance": ("FACTOR", "Give each site a long tail of its own, with this imbalance."),
}
_SGD: _Flags = {
    "rounds": ("N", "Rounds of training."),
    "participation": ("SHARE", "The share of sites that train in each round."),
    "epochs": ("N", "Local epochs in each round."),
    "batch_size": ("N", "Samples in each local step."),
    "lr": ("RATE", "The learning rate of local SGD."),
    "lr_schedule": ("NAME", "How that rate changes over the rounds: constant, cosine or step."),
    "momentum": ("M", "The momentum of local SGD."),
    "weight_decay": ("W", "The weight decay of local SGD."),
    "tail": (
        "CLASSES",
        "The classes that a method treats as the tail: names joined by commas, `few` for the "
        "rarest by count (the default), or `estimate` to infer them from the model.",
    ),
    "server_data": (
        "SOURCE",
        "Labelled samples that the server holds, for a method that trains on them, such as fedic.",
    ),
    "server_unlabelled": ("SOURCE", "Unlabelled samples that the server holds, to distil on."),
    "eval_every": ("N", "Evaluate every N rounds, and in each of the last nine."),
    "audit_every": (
        "N",
        "Every N rounds, measure each site's exact leave-one-out effect on the tail classes.",
    ),
}
_RUNNING: _Flags = {
    "workers": ("N", "How many processes to use. Results do not depend on it."),
    "device": ("NAME", "Where to compute: auto, cpu, cuda or mps."),
    "runtime": (
        "NAME",
        "`batched` trains many sites' small networks in one step, and `general` one after "
        "another. Default: auto.",
    ),
}
#: The last panel, which a command's own flags can join.
RUNNING_PANEL = "Speed and logging"
_PANELS = {
    "Your data": _DATA,
    "Method and output": _MODEL,
    "Validation": _VALIDATION,
    "Privacy": _PRIVACY,
    "Benchmarks and simulated sites": _BENCHMARKS,
    "Training a network with SGD": _SGD,
    RUNNING_PANEL: _RUNNING,
}

#: What a flag means for one command, where that is not the usual.
_OWN_HELP = {
    ("compare", "method"): "A method to compare. Repeat it for each. The first is the baseline.",
    ("compare", "seed"): "The first random seed. Default: 0.",
    ("partition", "out"): "Save the split, for --split-file, as this .csv file or in this folder.",
    ("schema", "out"): "The file to write. Default: schema.toml.",
    ("init", "data"): "In place of --site: a sample table that has the sites and the columns.",
    ("init", "out"): "The folder for the deployment's files. Default: deployment.",
}

_SIMULATING = ("runtime", "workers", "audit_every")
#: Flags that a command's help leaves out. It still takes them, so that the flags of a run can be
#: pasted, and it says why if it has to refuse one.
_UNLISTED = {
    "partition": {*_MODEL, *_PRIVACY, *_SGD, *_RUNNING} - {"seed", "out", "set"},
    "schema": {name for flags in _PANELS.values() for name in flags}
    - {"data", "label", "client_column", "group_column", "ignore", "out", "set"},
    "local": {*_SIMULATING},
    "init": {*_SIMULATING, *_BENCHMARKS, "device", "split_file", "test_data"} - {"preset"},
}

ConfigFile = Annotated[
    str | None,
    typer.Argument(metavar="[CONFIG.toml]", help="A TOML file of options. Flags override it."),
]
Command = Callable[..., None]


def with_shared_flags(command: Command) -> Command:
    """Return the command with the shared flags, which it receives as one `options` dict."""
    unlisted = _UNLISTED.get(command.__name__, ())
    declared = inspect.signature(command).parameters
    specific = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in declared.items()
        if name != "options"
    ]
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
                    help=_OWN_HELP.get((command.__name__, name), text),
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

    parameters = [*shared, *specific]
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
