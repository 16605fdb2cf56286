"""The commands that use a saved model."""

import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedtail import files

if TYPE_CHECKING:
    from fedtail.serving.predictor import Predictor

Model = Annotated[Path, typer.Argument(help="A run folder, or its model.safetensors.")]
Mix = Annotated[
    str | None,
    typer.Option(
        "--class-mix",
        metavar="MIX",
        help="Give probabilities and predictions at other class shares: balanced, training, "
        "client:NAME, or shares such as a=0.98,b=0.02.",
    ),
]
Calibrated = Annotated[
    bool, typer.Option("--calibrated", help="Correct the risks by the held-out samples.")
]
Threshold = Annotated[
    list[str] | None,
    typer.Option(metavar="CLASS=RISK", help="Predict a class from this risk on, such as ill=0.05."),
]
Sensitivity = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=SHARE", help="Find this share of a class's cases, such as ill=0.9."
    ),
]
Specificity = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=SHARE",
        help="Leave this share of the other samples unflagged, such as ill=0.95.",
    ),
]
Coverage = Annotated[
    float | None,
    typer.Option(metavar="SHARE", help="Add candidates that hold each class at this rate."),
]
Client = Annotated[str | None, typer.Option(metavar="NAME", help="Use this site's own model.")]
Trust = Annotated[bool, typer.Option("--trust-code", help="Import the code that the model names.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="How to read, such as --set data.decimal=,"),
]
Column = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="By default, as in training.")
]
Grouping = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Rows that share it count as related in intervals."),
]


def predict(
    model: Model,
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A table, an image, a folder or an .npz file.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="By default, standard output.")
    ] = None,
    id_column: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column to copy to the output.")
    ] = None,
    reasons: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Add the N columns that move each row's risk most."),
    ] = None,
    reasons_for: Annotated[
        str | None,
        typer.Option(
            metavar="CLASS",
            help="The class to explain. By default, the rarer of two, or else the predicted one.",
        ),
    ] = None,
    class_mix: Mix = None,
    calibrated: Calibrated = False,
    threshold: Threshold = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    coverage: Coverage = None,
    client: Client = None,
    trust_code: Trust = False,
    settings: Settings = None,
) -> None:
    """Predict a class for each new sample, and give each class's risk."""
    from fedtail.api import predicting
    from fedtail.cli import messages
    from fedtail.config.options import from_flags
    from fedtail.errors import FedtailError
    from fedtail.report.formats.terminal import ProgressBar
    from fedtail.serving.output_paths import check_predictions_path
    from fedtail.serving.reasons import AskedReasons

    if reasons is None and reasons_for is not None:
        raise FedtailError("--reasons-for needs the number of reasons too. Add --reasons 3.")
    points = threshold, sensitivity, specificity
    loaded = _load(model, class_mix, calibrated, points, coverage, client, trust_code)
    if out is not None:
        check_predictions_path(out, source)
    options = from_flags({}, settings or [])
    with ProgressBar() as bar:
        asked = None if reasons is None else AskedReasons(reasons, reasons_for, bar)
        text, notices = predicting.predictions(loaded, source, id_column or [], options, asked)
    messages.notices(notices)
    if out is None:
        sys.stdout.buffer.write(text.encode())
    else:
        files.write(out, text)
        messages.say(f"Wrote {out}", stderr=True)


def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(help="Labelled data, in any form that run takes.")],
    label: Column = None,
    client_column: Column = None,
    group_column: Grouping = None,
    subgroup: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also score by its values or ranges.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every score as JSON.")] = False,
    class_mix: Mix = None,
    calibrated: Calibrated = False,
    threshold: Threshold = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    coverage: Coverage = None,
    client: Client = None,
    trust_code: Trust = False,
    settings: Settings = None,
) -> None:
    """Score a saved model on new labelled data."""
    from fedtail.api import predicting
    from fedtail.cli import messages, output
    from fedtail.config.options import from_flags

    roles = {"label": label, "client_column": client_column, "group_column": group_column}
    options = from_flags({**roles, "subgroup": subgroup}, settings or [])
    points = threshold, sensitivity, specificity
    loaded = _load(model, class_mix, calibrated, points, coverage, client, trust_code)
    scores = loaded.evaluate(data, **options)
    messages.notices(scores["notices"])
    if as_json:
        print(json.dumps(scores))
    else:
        output.tables(predicting.evaluation_tables(scores))


def adapt(
    model: Model,
    data: Annotated[str, typer.Argument(help="One site's labelled rows, as its patients come.")],
    out: Annotated[
        Path, typer.Option(metavar="NEW", help="A new folder, or a new .safetensors file.")
    ],
    label: Column = None,
    group_column: Grouping = None,
    threshold: Threshold = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    client: Client = None,
    trust_code: Trust = False,
    settings: Settings = None,
) -> None:
    """Recalibrate a model for a site that took no part, and choose its threshold there."""
    from fedtail.api import predicting
    from fedtail.cli import messages, output
    from fedtail.config.options import from_flags

    options = from_flags({"label": label, "group_column": group_column}, settings or [])
    points = [_joined(given) for given in (threshold, sensitivity, specificity)]
    tables, passages = predicting.adaptation(model, client, trust_code, data, out, points, options)
    output.tables(tables)
    output.items(passages)
    messages.say(f"Wrote {out}, with its card.")


def export(
    model: Model,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.onnx", help="By default, beside the model.")
    ] = None,
    class_mix: Mix = None,
    calibrated: Calibrated = False,
    threshold: Threshold = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    coverage: Coverage = None,
    client: Client = None,
    trust_code: Trust = False,
) -> None:
    """Write a model as ONNX, with its corrections, scaling and class names."""
    from fedtail.cli import messages

    points = threshold, sensitivity, specificity
    loaded = _load(model, class_mix, calibrated, points, coverage, client, trust_code)
    if out is None:
        out = model / "model.onnx" if model.is_dir() else model.with_suffix(".onnx")
    loaded.export(out)
    messages.say(f"Wrote {out}. Its metadata key test_rows has rows to check a runtime with.")


def _joined(given: list[str] | None) -> str | None:
    """Return the values of a repeated flag as one."""
    return ",".join(given) if given else None


def _load(
    model: Path,
    mix: str | None,
    calibrated: bool,
    points: Sequence[list[str] | None],
    coverage: float | None,
    client: str | None,
    trust_code: bool,
) -> "Predictor":
    """Return a saved model, after saying what its outputs mean and what it promises.

    `points` has what was given for --threshold, --sensitivity and --specificity.
    """
    from fedtail.cli import messages
    from fedtail.errors import FedtailWarning
    from fedtail.serving.opening import load

    threshold, sensitivity, specificity = map(_joined, points)
    # What Python would warn of is among the notices.
    with warnings.catch_warnings(action="ignore", category=FedtailWarning):
        loaded = load(
            model,
            client=client,
            class_mix=mix,
            trust_code=trust_code,
            calibrated=calibrated,
            threshold=threshold,
            sensitivity=sensitivity,
            specificity=specificity,
            coverage=coverage,
        )
    for text in (*loaded.notices, *loaded.promises):
        messages.say(text, stderr=True)
    return loaded
