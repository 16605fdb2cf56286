"""The ONNX file that `fedtail export` writes.

It is one graph of opset 20, with the corrections, value labels, preprocessing and any operating
point. It is saved only if its probabilities are within 0.0001 of those of `predict` on invented
rows. Its inputs are:

- Tables: `numbers` (float64, with NaN for an empty cell and dates as days since 1970) and
  `categories` (text, with `""` for an empty cell). If a correction is for one site, the client
  column is the last of `categories`.
- Images: `images`, as (sample, height, width, channel) at the training size.
- Signals: `signals`, as (sample, channel, time).

Categories may differ from training in letter case and spacing, and `3.0` matches `3`. The caller
must turn a cell such as `72 kg` or `<5` into a number.

The outputs are `probabilities` and `prediction`. `--coverage` adds `candidates`, with a boolean for
each class. These metadata keys hold JSON:

- `classes`, `class_mix`, `numbers` and `categories`: the names, in order
- `notices` and `promises`: what the outputs mean, and what the thresholds guarantee
- `test_rows`: a few invented `inputs`, with their expected `outputs`
"""

import json
import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtail.config.schema import Data
from fedtail.data.dataset import Array
from fedtail.errors import FedtailError, first_line, missing_extra
from fedtail.serving.onnx.cell_rules import CellRules
from fedtail.serving.onnx.graph import Graph
from fedtail.serving.onnx.invented_rows import CATEGORIES, invented_samples
from fedtail.serving.onnx.text_nodes import ML_DOMAIN, give_class_names, take_text
from fedtail.serving.output_rule import Outputs
from fedtail.serving.served_model import ServedModel

_TOLERANCE = 1e-4
#: The first version of ONNX's operators that can match text against a pattern.
_OPSET = 20
#: The numbers that the graph's text input is turned into.
_CODES = "codes"
_PROBABILITIES = "probabilities"
#: The answer as a label, and the output that gives its class name.
_ANSWER = "chosen"
_PREDICTION = "prediction"
_CANDIDATES = "candidates"


def to_onnx(served: ServedModel, options: Data, statements: Mapping[str, Sequence[str]]) -> bytes:
    """Return the model as the content of an ONNX file. `options` say how new rows are read.

    The graph is run on invented raw samples, and refused unless it agrees with `predict`. The file
    holds those samples with their outputs, and the `statements` about the model.
    """
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise missing_extra("Exporting", "onnx", "onnx onnxruntime onnxscript") from None
    if served.form.texts:
        raise FedtailError(
            "A model of free text cannot be exported, since ONNX has no standard tokenizer. Use "
            "fedtail predict or fedtail.load."
        )
    # The graph's backbone computes in float32, whatever features the model was fitted on.
    served = served.in_float32()
    rules = CellRules.of(served.form, options)
    feeds, samples = invented_samples(served.form, served.metadata.preprocessing, rules, options)
    expected = _by_name(served, served.outputs(samples))
    try:
        model = _onnx_model(onnx, served, rules, feeds)
        test_rows = {"inputs": _plain(feeds), "outputs": _plain(expected)}
        properties = _description(served, rules) | {**statements, "test_rows": test_rows}
        onnx.helper.set_model_props(
            model, {key: json.dumps(value) for key, value in properties.items() if value}
        )
        content: bytes = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        (probabilities,) = session.run([_PROBABILITIES], feeds)
    except Exception as error:  # The exporter traces the user's code.
        reason = first_line(error.__cause__ or error)
        if operation := re.search(r"torch\.ops\.aten\.(\w+)", reason):
            reason = f"ONNX has nothing for its operation {operation[1]}. Use another layer there."
        raise FedtailError(f"This model cannot be exported to ONNX: {reason}") from error
    gap = np.abs(probabilities - expected[_PROBABILITIES]).max()
    if np.isnan(gap) or gap > _TOLERANCE:
        raise FedtailError(
            f"The ONNX graph differs from the model by {gap:.2g}, so it was not saved."
        )
    return content


def is_own_export(path: Path) -> bool:
    """Return whether fedtail wrote an ONNX file, as the keys of its properties show."""
    content = path.read_bytes()
    return b"\x0a\x07classes\x12" in content and b"\x0a\x09class_mix\x12" in content


def _onnx_model(onnx: Any, served: ServedModel, rules: CellRules, feeds: dict[str, Array]) -> Any:
    """Return the whole graph, with text at both of its ends."""
    examples = {}
    # Tracing fewer samples than are checked shows that their number is free.
    for name, array in feeds.items():
        if name == CATEGORIES:
            examples[_CODES] = torch.zeros(array[1:].shape, dtype=torch.int64)
        else:
            examples[name] = torch.from_numpy(array[1:])
    multi_label = served.target.multi_label
    outputs = [_PROBABILITIES, _PREDICTION if multi_label else _ANSWER]
    if served.rule.decision.floors is not None:
        outputs.append(_CANDIDATES)
    model = _traced(Graph(served, rules).eval(), examples, outputs)
    if CATEGORIES in feeds:
        take_text(onnx, model, _CODES, CATEGORIES, rules.vocabulary)
    if not multi_label:
        give_class_names(onnx, model, _ANSWER, _PREDICTION, list(served.metadata.classes))
    model.opset_import.append(onnx.helper.make_opsetid(ML_DOMAIN, 2))
    return model


def _traced(graph: Graph, examples: dict[str, Tensor], outputs: list[str]) -> Any:
    """Return the graph as an ONNX model that takes any number of samples."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("sample")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=outputs,
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # The exporter's notes hold paths on this machine.
        del node.metadata_props[:]
    return model


def _description(served: ServedModel, rules: CellRules) -> dict[str, Any]:
    """Return what the file says of its inputs and outputs."""
    classes = served.metadata.classes
    categories = [{"name": c.name, "values": c.categories} for c in rules.category_columns]
    if rules.site_column is not None:
        categories.append({"name": rules.site_column, "values": rules.sites})
    return {
        "classes": classes,
        "class_mix": dict(zip(classes, served.rule.output_mix.tolist(), strict=True)),
        "numbers": [{"name": c.name, "type": c.type} for c in rules.number_columns],
        "categories": categories,
        "white": served.form.white,
    }


def _by_name(served: ServedModel, outputs: Outputs) -> dict[str, Array]:
    """Return a model's outputs as the graph gives them."""
    answers = outputs.answers.numpy()
    if not served.target.multi_label:
        answers = np.array(served.target.names(answers), object)
    named = {_PROBABILITIES: outputs.probabilities.numpy(), _PREDICTION: answers}
    if outputs.candidates is not None:
        named[_CANDIDATES] = outputs.candidates.numpy()
    return named


def _plain(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Return arrays as lists for JSON, which has null for NaN."""
    plain = {}
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            shortest = array.astype(str).astype(float)
            array = np.where(np.isnan(array), None, shortest)  # type: ignore[call-overload]
        plain[name] = array.tolist()
    return plain
