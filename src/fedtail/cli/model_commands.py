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

_DECISIONS = "Decision thresholds"
_RISKS = "Adjusting the risks"

Model = Annotated[Path, typer.Argument(help="A run folder, or its model.safetensors.")]
Mix = Annotated[
    str | None,
    typer.Option(
        "--class-mix",
        metavar="MIX",
        help="Give probabilities and predictions at another prevalence: balanced, training, "
        "client:NAME for a site's, or shares such as healthy=0.98,ill=0.02.",
        rich_help_panel=_RISKS,
    ),
]
Calibrated = Annotated[
    bool,
    typer.Option(
        "--calibrated",
        help="Recalibrate the risks on the run's held-out samples.",
        rich_help_panel=_RISKS,
    ),
]
Threshold = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=RISK",
        help="Predict the class when its risk is at least this, such as ill=0.05.",
        rich_help_panel=_DECISIONS,
    ),
]
Sensitivity = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=SHARE",
        help="Choose the class's threshold to reach this sensitivity, such as ill=0.9.",
        rich_help_panel=_DECISIONS,
    ),
]
Specificity = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CLASS=SHARE",
        help="Choose the class's threshold to reach this specificity, such as ill=0.95.",
        rich_help_panel=_DECISIONS,
    ),
]
Coverage = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        help="Add conformal prediction sets, as `candidates`. For every class, they hold the true "
        "class at this rate, such as 0.9.",
        rich_help_panel=_DECISIONS,
    ),
]
Client = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Use this training site's own model, and not the shared one.",
        rich_help_panel=_RISKS,
    ),
]
Trust = Annotated[
    bool,
    typer.Option(
        "--trust-code",
        help="Allow importing the Python code that someone else's model names, such as a network "
        "of their own.",
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="An option for reading the data, such as `--set data.date_order=day-first`.",
    ),
]
Label = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="The column with the true class. Default: as in training."),
]
ClientColumn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="The column that names each row's site. Default: as in training."
    ),
]
Grouping = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="The column that names each row's patient, so that intervals allow for repeated "
        "patients. Default: as in training.",
    ),
]


def predict(
    model: Model,
    source: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="The new samples: a table, an image, a folder or an .npz file."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="The file to write. Default: standard output."),
    ] = None,
    id_column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="A column to copy to the output, such as a patient id."
        ),
    ] = None,
    reasons: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Add the N columns that move each row's risk most."),
    ] = None,
    reasons_for: Annotated[
        str | None,
        typer.Option(
            metavar="CLASS",
            help="The class that --reasons explains. Default: the rarer of two, or else the "
            "predicted one.",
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
    """Give each new sample's risk of every class, and a predicted class.

    The `p_` columns are risks at the training prevalence. With `direct` and
    `fedtail`, `prediction` treats all classes as equally important, so it need
    not be the class of highest risk. For example:

        fedtail predict run new_patients.csv --out risks.csv
    """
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
    data: Annotated[
        str, typer.Argument(help="Labelled data, in any form that `fedtail run` takes.")
    ],
    label: Label = None,
    client_column: ClientColumn = None,
    group_column: Grouping = None,
    subgroup: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Also give the scores by this column's values."),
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
    data: Annotated[
        str, typer.Argument(help="The new site's labelled rows, at its natural prevalence.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            metavar="NEW",
            help="Where to write the adapted model: a new folder or .safetensors file.",
        ),
    ],
    label: Label = None,
    group_column: Grouping = None,
    threshold: Threshold = None,
    sensitivity: Sensitivity = None,
    specificity: Specificity = None,
    client: Client = None,
    trust_code: Trust = False,
    settings: Settings = None,
) -> None:
    """Recalibrate a model for a new site, and choose its threshold there."""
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
        Path | None,
        typer.Option(metavar="FILE.onnx", help="The file to write. Default: beside the model."),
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
    """Write a model as ONNX, with its preprocessing, thresholds and class names."""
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
