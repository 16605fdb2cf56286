"""A run of fedtail, with the split and the features that a rival needs."""

import tempfile
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import fedtail
from fedtail.api.planning import one_run
from fedtail.config.layers import read_options
from fedtail.data.dataset import TEST, TRAIN
from fedtail.data.feed import Feed, storable
from fedtail.data.split.assignment import Split
from fedtail.events import silent
from fedtail.runs.execute import execute
from fedtail.runs.prepare import split_for
from fedtail.runs.spec import RunSpec
from fedtail.serving.predictor import Predictor


@dataclass
class Trained:
    spec: RunSpec
    split: Split
    model: Predictor
    summary: dict[str, Any]
    cpu_seconds: float

    @classmethod
    def of(cls, **options: Any) -> "Trained":
        with tempfile.TemporaryDirectory() as scratch:
            given = read_options(None, {**options, "out": scratch})
            spec, folder = one_run(given, "run", silent)
            start = time.process_time()
            summary = execute(spec, folder, silent, workers=1)
            seconds = time.process_time() - start
            return cls(spec, split_for(spec), fedtail.load(folder), summary, seconds)

    def by_side(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of the training samples, and of the test samples."""
        return values[self.split.sides == TRAIN], values[self.split.sides == TEST]

    def features(self) -> np.ndarray:
        """Return the model's inputs, or for signals its fixed features, standardised."""
        served, dataset = self.model._served, self.spec.dataset
        fitted = served.metadata.preprocessing
        stored = storable(fitted, np.array(dataset.inputs), dataset.columns, torch.float32)
        inputs = Feed(fitted, stored, torch.device("cpu"), torch.float32).batch(
            torch.arange(len(stored))
        )
        if dataset.kind == "table":
            return inputs.numpy()
        features = served.model.backbone(inputs).numpy()
        training, _ = self.by_side(features)
        return (features - training.mean(axis=0)) / training.std(axis=0).clip(1e-6)
