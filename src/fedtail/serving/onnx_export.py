"""A served model as one ONNX graph, from raw values to probabilities and a class name."""

import copy
import json
import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.data.dataset import Array, Dataset, unlabelled
from fedtail.data.feed import SignalGuard
from fedtail.data.table_encoding import squeezed
from fedtail.errors import FedtailError, first_line, missing_extra
from fedtail.models.frozen import brightest
from fedtail.serving.exportable_layers import replace_adaptive_max_pools
from fedtail.serving.served_model import ServedModel

_TOLERANCE = 1e-4
_NO_BOUND = 1e150
#: The graph's text input, and the numbers that it is turned into.
_CATEGORIES = "categories"
_CODES = "codes"
_PROBABILITIES = "probabilities"
#: The answer as a label, and the output that gives its class name.
_ANSWER = "chosen"
_PREDICTION = "prediction"
_CANDIDATES = "candidates"
_ML_DOMAIN = "ai.onnx.ml"


class _Graph(nn.Module):
    """A served model in torch operations. Categories arrive as places in `vocabulary`."""

    def __init__(self, served: ServedModel) -> None:
        super().__init__()
        self.encoder: nn.Module | None = served.encoder
        joined = served.metadata.joined
        if joined is not None and joined.image is not None:
            self.encoder = joined.encoders.image_encoder(joined.image)[0]
        self.model = copy.deepcopy(served.model).float()
        self.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        replace_adaptive_max_pools(self.model)
        self._preprocessing = served.metadata.preprocessing
        self._form = served.form
        self.guard = SignalGuard(self._preprocessing) if self._form.kind == "signal" else None
        self._outputs_for = served.outputs_for
        columns = self._preprocessing.columns
        self.numeric = [i for i, column in enumerate(columns) if column.categories is None]
        self.coded = [i for i, column in enumerate(columns) if column.categories is not None]
        self.vocabulary = sorted({name for column in columns for name in column.categories or ()})

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return each sample's probabilities, its answer as a label, and any candidates."""
        values = inputs[0]
        image = self._form.image or self._form
        if image.kind == "image":
            values = values.float().permute(0, 3, 1, 2)
        if self.encoder is not None:
            inputs = self._with_features(self.encoder(values / brightest(image)), inputs[1:])
        if self._preprocessing.kind == "table":
            scaled = self._table(inputs[0], inputs[-1])
        else:
            by_channel = (-1, *[1] * (values.ndim - 2))
            mean = torch.tensor(self._preprocessing.mean).view(by_channel)
            scale = torch.tensor(self._preprocessing.scale).view(by_channel)
            scaled = (values - mean) / scale
        if self.guard is not None:
            scaled = self.guard(scaled)
        _, logits = self.model(scaled)
        return tuple(output for output in self._outputs_for(logits) if output is not None)

    def _with_features(self, features: Tensor, others: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return the numbers, which end in an image's features, and then any codes."""
        if not any(column.categories is None for column in self._form.columns):
            return features, *others
        numbers, *codes = others
        return torch.cat([numbers, features.to(numbers)], dim=1), *codes

    def _table(self, numbers: Tensor, codes: Tensor) -> Tensor:
        """Return a table's scaled numbers, one-hot categories and flags for missing values."""
        fitted = self._preprocessing
        slots = [(i, name) for i in self.coded for name in fitted.columns[i].categories or ()]
        pieces = []
        flags: list[Tensor] = []
        if self.numeric:
            scaled, flags = self._numbers(numbers)
            pieces.append(scaled)
        if slots:
            code_of = {name: code for code, name in enumerate(self.vocabulary)}
            slot_columns = torch.tensor([self.coded.index(i) for i, _ in slots])
            slot_codes = torch.tensor([code_of[name] for _, name in slots])
            pieces.append((codes.index_select(1, slot_columns) == slot_codes).float())
        pieces += flags
        # The model has each column's values in the order of the columns, and the flags last.
        columns = [*self.numeric, *(i for i, _ in slots)]
        columns += [len(fitted.columns)] * fitted.flags
        order = torch.tensor(np.argsort(columns, kind="stable").tolist())
        return torch.cat(pieces, dim=1).index_select(1, order)

    def _numbers(self, numbers: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return a table's scaled numbers, and its groups of flags."""
        fitted = self._preprocessing
        mean = numbers.new_tensor([fitted.mean[i] for i in self.numeric])
        scale = numbers.new_tensor([fitted.scale[i] for i in self.numeric])
        scaled = (numbers - mean) / scale
        if fitted.ranges:
            ranges = [fitted.ranges[i] or (-_NO_BOUND, _NO_BOUND) for i in self.numeric]
            low, high = numbers.new_tensor(ranges).unbind(1)
            scaled = squeezed(numbers, low, high, mean, scale)
        is_blank = numbers.isnan()
        flags = []
        if fitted.flagged:
            flagged = torch.tensor([self.numeric.index(i) for i in fitted.flagged])
            flags.append(is_blank.index_select(1, flagged).float())
        if fitted.stand_ins:
            places = torch.tensor([self.numeric.index(i) for i, _, _ in fitted.stand_ins])
            low, high = numbers.new_tensor([span for _, *span in fitted.stand_ins]).unbind(1)
            cells = numbers.index_select(1, places)
            flags.append(((cells >= low) & (cells <= high)).float())
            of_column = (places[:, None] == torch.arange(len(self.numeric))).float()
            is_blank = is_blank | (flags[-1] @ of_column > 0)
        return torch.where(is_blank, 0.0, scaled.float()), flags


def to_onnx(served: ServedModel, mix: Mapping[str, float], promises: Sequence[str]) -> bytes:
    """Return the model as the content of an ONNX file.

    The graph is run on made-up samples, and refused unless it agrees with the model.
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
    graph = _Graph(served).eval()
    trial = _trial(served)
    feeds = _feeds(graph, trial)
    examples = {}
    for name, array in feeds.items():
        if name == _CATEGORIES:
            examples[_CODES] = torch.zeros(array.shape, dtype=torch.int64)
        else:
            examples[name] = torch.from_numpy(array)
    multi_label = served.target.multi_label
    outputs = [_PROBABILITIES, _PREDICTION if multi_label else _ANSWER]
    if served.decision.floors is not None:
        outputs.append(_CANDIDATES)
    try:
        model = _traced(graph, examples, outputs)
        if graph.coded:
            _take_categories_as_text(onnx, model, graph.vocabulary)
        if not multi_label:
            _give_class_names(onnx, model, list(served.metadata.classes))
        model.opset_import.append(onnx.helper.make_opsetid(_ML_DOMAIN, 2))
        onnx.helper.set_model_props(model, _properties(served, mix, promises))
        content: bytes = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        # Another number of samples than was traced shows that the batch size is free.
        fewer = {name: array[1:] for name, array in feeds.items()}
        (probabilities,) = session.run([_PROBABILITIES], fewer)
    except Exception as error:  # The exporter traces the user's code.
        reason = first_line(error.__cause__ or error)
        if operation := re.search(r"torch\.ops\.aten\.(\w+)", reason):
            reason = f"ONNX has nothing for its operation {operation[1]}. Use another layer there."
        raise FedtailError(f"This model cannot be exported to ONNX: {reason}") from error
    gap = np.abs(probabilities - served.probabilities(trial)[1:]).max()
    if np.isnan(gap) or gap > _TOLERANCE:
        raise FedtailError(
            f"The ONNX graph differs from the model by {gap:.2g}, so it was not saved."
        )
    return content


def is_own_export(path: Path) -> bool:
    """Return whether fedtail wrote an ONNX file, as the keys of its properties show."""
    content = path.read_bytes()
    return b"\x0a\x07classes\x12" in content and b"\x0a\x09class_mix\x12" in content


def _traced(graph: _Graph, examples: dict[str, Tensor], outputs: list[str]) -> Any:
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
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # The exporter's notes hold paths on this machine.
        del node.metadata_props[:]
    return model


def _take_categories_as_text(onnx: Any, model: Any, vocabulary: list[str]) -> None:
    """Replace the input of codes with one of text, which the graph looks up."""
    codes = model.graph.input[-1]
    codes.name = _CATEGORIES
    codes.type.tensor_type.elem_type = onnx.TensorProto.STRING
    lookup = onnx.helper.make_node(
        "LabelEncoder",
        [_CATEGORIES],
        [_CODES],
        domain=_ML_DOMAIN,
        keys_strings=vocabulary,
        values_int64s=range(len(vocabulary)),
    )
    model.graph.node.insert(0, lookup)


def _give_class_names(onnx: Any, model: Any, classes: list[str]) -> None:
    """Replace the output of labels with one of class names."""
    lookup = onnx.helper.make_node(
        "LabelEncoder",
        [_ANSWER],
        [_PREDICTION],
        domain=_ML_DOMAIN,
        keys_int64s=range(len(classes)),
        values_strings=classes,
    )
    model.graph.node.append(lookup)
    names = onnx.helper.make_tensor_value_info(_PREDICTION, onnx.TensorProto.STRING, ["sample"])
    model.graph.output[1].CopyFrom(names)


def _properties(
    served: ServedModel, mix: Mapping[str, float], promises: Sequence[str]
) -> dict[str, str]:
    """Return what the file says of its inputs and outputs, each as JSON."""
    columns = served.form.columns
    properties = {
        "classes": served.metadata.classes,
        "class_mix": mix,
        "promises": promises,
        "numbers": [{"name": c.name, "type": c.type} for c in columns if c.categories is None],
        "categories": [{"name": c.name, "values": c.categories} for c in columns if c.categories],
        "white": served.form.white,
    }
    return {key: json.dumps(value) for key, value in properties.items() if value}


def _trial(served: ServedModel) -> Dataset:
    """Return a few made-up samples. In a table, the last two have stray values and none."""
    form = served.form
    fitted = served.metadata.preprocessing
    rng = np.random.default_rng(0)
    values: Array = rng.random((5, *form.shape))
    if form.kind == "table":
        count = len(form.columns)
        values = (2 * values - 1) * fitted.scale[:count] + fitted.mean[:count]
        for index, column in enumerate(form.columns):
            if column.categories is not None:
                values[:, index] = rng.integers(len(column.categories), size=len(values))
            else:
                values[-2, index] += 100 * fitted.scale[index]
                values[-1, index] = np.nan
        for index, low, _ in fitted.stand_ins:
            values[-2, index] = low
    elif form.pixels:
        values = (values * 255).astype(np.uint8)
    else:
        values = values.astype(np.float32)
        if form.kind == "signal":
            values[-1, :, 0] = np.nan
    images = None
    if form.image is not None:
        images = rng.integers(256, size=(len(values), *form.image.shape), dtype=np.uint8)
    return Dataset(
        form.kind, values, columns=form.columns, images=images, **unlabelled(len(values))
    )


def _feeds(graph: _Graph, trial: Dataset) -> dict[str, Array]:
    """Return the samples as the ONNX graph takes them, by input name."""
    if trial.kind != "table":
        return {f"{trial.kind}s": trial.inputs}
    texts = [
        np.array(trial.columns[i].categories, object)[trial.inputs[:, i].astype(int)]
        for i in graph.coded
    ]
    numeric = [index for index in graph.numeric if index < len(trial.columns)]
    feeds = {} if trial.images is None else {"images": trial.images}
    feeds |= {"numbers": trial.inputs[:, numeric], _CATEGORIES: np.array(texts, object).T}
    return {name: np.ascontiguousarray(array) for name, array in feeds.items() if array.size}
