"""A served model as one ONNX graph, from raw values to probabilities and a class name."""

import copy
import json
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtail.data.dataset import Array, Dataset
from fedtail.errors import FedtailError, first_line, missing_extra
from fedtail.models.frozen import brightest
from fedtail.serving.served_model import ServedModel

_TOLERANCE = 1e-4
_CODES, _PROBABILITIES = "codes", "probabilities"


class _Graph(nn.Module):
    """A served model in torch operations. Categories arrive as places in `vocabulary`."""

    def __init__(self, served: ServedModel) -> None:
        super().__init__()
        self.encoder, self.model = served.encoder, copy.deepcopy(served.model).float()
        self.model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        own, self._form = served.about.preprocessing, served.form
        self._own, self._shift = own, served.shift.float()
        self.numeric = [i for i, column in enumerate(own.columns) if column.categories is None]
        self.coded = [i for i, column in enumerate(own.columns) if column.categories is not None]
        self.vocabulary = sorted({name for c in own.columns for name in c.categories or ()})

    def forward(self, *inputs: Tensor) -> Tensor:
        values, own = inputs[0], self._own
        if self._form.kind == "image":
            values = values.float().permute(0, 3, 1, 2)
        if self.encoder is not None:
            inputs = (self.encoder(values / brightest(self._form)),)
        if own.kind == "table":
            scaled = self._table(inputs[0], inputs[-1])
        else:
            shape = (-1, *[1] * (values.ndim - 2))
            scaled = (values - torch.tensor(own.mean).view(shape)) / torch.tensor(own.scale).view(
                shape
            )
        logits: Tensor = self.model(scaled)[1]
        return (logits + self._shift).softmax(dim=1)

    def _table(self, numbers: Tensor, codes: Tensor) -> Tensor:
        own, pieces = self._own, []
        slots = [(i, name) for i in self.coded for name in own.columns[i].categories or ()]
        if self.numeric:
            mean, scale = (
                torch.tensor([v[i] for i in self.numeric], dtype=numbers.dtype)
                for v in (own.mean, own.scale)
            )
            pieces.append(torch.where(numbers.isnan(), 0.0, ((numbers - mean) / scale).float()))
        if slots:
            place = {name: index for index, name in enumerate(self.vocabulary)}
            chosen = codes.index_select(1, torch.tensor([self.coded.index(i) for i, _ in slots]))
            pieces.append((chosen == torch.tensor([place[name] for _, name in slots])).float())
        if own.flagged:
            gaps = numbers.index_select(
                1, torch.tensor([self.numeric.index(i) for i in own.flagged])
            )
            pieces.append(gaps.isnan().float())
        # The model has each column's values in the order of the columns, and the flags last.
        columns = [*self.numeric, *(i for i, _ in slots), *[len(own.columns)] * len(own.flagged)]
        order = torch.tensor(np.argsort(columns, kind="stable").tolist())
        return torch.cat(pieces, dim=1).index_select(1, order)


def to_onnx(served: ServedModel, mix: Mapping[str, float]) -> bytes:
    """The graph is run on made-up samples, and refused unless it agrees with the model."""
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise missing_extra("Exporting", "onnx", "onnx onnxruntime onnxscript") from None
    graph = _Graph(served).eval()
    trial = _trial(served)
    feeds = _feeds(graph, trial)
    examples = {
        _CODES if name == "categories" else name: torch.zeros(array.shape, dtype=torch.int64)
        if name == "categories"
        else torch.from_numpy(array)
        for name, array in feeds.items()
    }
    try:
        model = _traced(graph, examples)
        _name_things(onnx, model, graph, list(served.about.classes))
        columns = served.form.columns
        about = {
            "classes": served.about.classes,
            "class_mix": mix,
            "numbers": [{"name": c.name, "type": c.type} for c in columns if c.categories is None],
            "categories": [
                {"name": c.name, "values": c.categories} for c in columns if c.categories
            ],
            "white": served.form.white,
        }
        onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in about.items() if v})
        content: bytes = model.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        # Another number of samples than was traced shows that the batch size is free.
        (found,) = session.run([_PROBABILITIES], {name: own[1:] for name, own in feeds.items()})
    except Exception as error:  # The exporter traces the user's code.
        reason = first_line(error.__cause__ or error)
        raise FedtailError(f"This model cannot be exported to ONNX: {reason}") from error
    if not (gap := np.abs(found - served.probabilities(trial)[1:]).max()) <= _TOLERANCE:
        raise FedtailError(
            f"The ONNX graph differs from the model by {gap:.2g}, so it was not saved."
        )
    return content


def _traced(graph: _Graph, examples: dict[str, Tensor]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("sample")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=[_PROBABILITIES],
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # The exporter's notes hold paths on this machine.
        del node.metadata_props[:]
    return model


def _name_things(onnx: Any, model: Any, graph: _Graph, classes: list[str]) -> None:
    """Take categories as text, and give the class's name."""
    helper, text, nodes = onnx.helper, onnx.TensorProto.STRING, model.graph.node
    if graph.coded:
        codes = model.graph.input[-1]
        codes.name, codes.type.tensor_type.elem_type = "categories", text
        table = {"keys_strings": graph.vocabulary, "values_int64s": range(len(graph.vocabulary))}
        nodes.insert(
            0,
            helper.make_node(
                "LabelEncoder", ["categories"], [_CODES], domain="ai.onnx.ml", **table
            ),
        )
    table = {"keys_int64s": range(len(classes)), "values_strings": classes}
    nodes.append(helper.make_node("ArgMax", [_PROBABILITIES], ["chosen"], axis=1, keepdims=0))
    nodes.append(
        helper.make_node("LabelEncoder", ["chosen"], ["prediction"], domain="ai.onnx.ml", **table)
    )
    model.graph.output.append(helper.make_tensor_value_info("prediction", text, ["sample"]))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def _trial(served: ServedModel) -> Dataset:
    form, own, rng = served.form, served.about.preprocessing, np.random.default_rng(0)
    values: Array = rng.random((5, *form.shape))
    if form.kind == "table":
        values = (2 * values - 1) * own.scale + own.mean
        for index, column in enumerate(form.columns):
            if column.categories is not None:
                values[:, index] = rng.integers(len(column.categories), size=len(values))
            else:
                values[-1, index] = np.nan
    else:
        values = (values * 255).astype(np.uint8) if form.pixels else values.astype(np.float32)
    return Dataset(form.kind, values, np.zeros(len(values), np.int64), [""], columns=form.columns)


def _feeds(graph: _Graph, trial: Dataset) -> dict[str, Array]:
    if trial.kind != "table":
        return {f"{trial.kind}s": trial.inputs}
    texts = [
        np.array(trial.columns[i].categories, object)[trial.inputs[:, i].astype(int)]
        for i in graph.coded
    ]
    feeds = {"numbers": trial.inputs[:, graph.numeric], "categories": np.array(texts, object).T}
    return {name: np.ascontiguousarray(own) for name, own in feeds.items() if own.size}
