"""The FedAvg job in plain PyTorch, for the contenders that do not have fedtail installed."""

import json
import os
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

PAD = 4


class Job:
    """What `export.py` wrote: the samples, the partition, the first weights and the settings."""

    def __init__(self) -> None:
        self.folder = Path(os.environ["SPEED_JOB"])
        settings = json.loads((self.folder / "job.json").read_text())
        self.rounds, self.lr, self.momentum = (settings[k] for k in ("rounds", "lr", "momentum"))
        self.batch_size, self.images = settings["batch_size"], settings["images"]
        self.classes = settings["classes"]
        with np.load(self.folder / "data.npz") as stored:
            arrays = {name: torch.from_numpy(stored[name]) for name in stored}
        self.inputs, self.labels, self.test = arrays["inputs"], arrays["labels"], arrays["test"]
        self.mean, self.scale = arrays["mean"], arrays["scale"]
        self.shards = arrays["train"].split(arrays["sizes"].tolist())
        self._weights = [arrays[f"weight_{index}"] for index in range(settings["weights"])]
        self._marks: list[float] = []

    @cached_property
    def sizes(self) -> list[int]:
        return [len(shard) for shard in self.shards]

    def model(self, channels_last: bool) -> nn.Module:
        """fedtail's `cnn` or `mlp`, with the same initial weights."""
        layers: list[nn.Module] = []
        if self.images:
            for before, after, kernel, stride in (
                (3, 16, 4, 2),
                (16, 32, 3, 2),
                (32, 32, 3, 1),
                (32, 64, 3, 2),
            ):
                convolution = nn.Conv2d(before, after, kernel, stride, 1, bias=False)
                layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
        size, width = (1024, 64) if self.images else (self.inputs.shape[1], 128)
        model = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(size, width), nn.ReLU(), nn.Linear(width, self.classes)
        )
        model.load_state_dict(dict(zip(model.state_dict(), self._weights, strict=True)))
        return model.to(memory_format=torch.channels_last) if channels_last else model

    def scaled(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.images:
            return inputs
        return ((inputs.float() - self.mean) / self.scale).movedim(-1, -3)

    def epoch(self, client: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A client's samples, shuffled and augmented all at once. The peers get this fast path."""
        rows = self.shards[client][torch.randperm(self.sizes[client])]
        inputs = self.inputs[rows]
        if self.images:
            padded = F.pad(inputs, (0, 0, PAD, PAD, PAD, PAD))
            windows = padded.unfold(1, 32, 1).unfold(2, 32, 1).movedim(3, -1)
            top, left = torch.randint(2 * PAD + 1, (2, len(rows)))
            inputs = windows[torch.arange(len(rows)), top, left].contiguous()
            mirrored = torch.rand(len(rows)) < 0.5
            inputs[mirrored] = inputs[mirrored].flip(2)
        return self.scaled(inputs), self.labels[rows]

    def mark(self) -> None:
        """Call this at the end of every round."""
        self._marks.append(time.perf_counter())

    def finish(self, model: nn.Module) -> None:
        """Write the result. The first round is left out of the rate, as start-up."""
        if len(self._marks) != self.rounds:
            raise RuntimeError(f"{len(self._marks)} rounds ran, and not {self.rounds}")
        with torch.no_grad():
            model.eval()
            chosen = [
                model(self.scaled(self.inputs[rows])).argmax(1) for rows in self.test.split(250)
            ]
        accuracy = (torch.cat(chosen) == self.labels[self.test]).float().mean().item()
        rate = sum(self.sizes) * (self.rounds - 1) / (self._marks[-1] - self._marks[0])
        (self.folder / "result.json").write_text(json.dumps({"rate": rate, "accuracy": accuracy}))
