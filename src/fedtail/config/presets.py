"""Named benchmark settings, and the defaults for data that comes without one.

`--data` points a preset at a local copy of its data. `digits` needs no download. `cifar10-compact`
is the best setting found for two CPU cores. `cifar10-resnet8` is the protocol of CReFF, FedIC, RUCR
and FedYoYo. The `-paper` presets follow the CRePA paper. It gives no epochs, batch size or
momentum, so those follow Fed-GraB's code, and it gives no model or schedule for PTB-XL.
`cifar10-resnet8` and the `-paper` presets need a GPU, and have not been run at full size.
"""

from pathlib import Path
from typing import Any

EXPERIMENTS = Path(__file__).parent / "experiments"

_LONG_TAIL = {"clients": 40, "imbalance": 100, "alpha": 0.5}

_PAPER = {
    "rounds": 300,
    "lr": 0.01,
    "epochs": 5,
    "batch_size": 10,
    "momentum": 0.5,
    "eval_every": 1,
}

#: Each states every option that the defaults below have, so that none of those leaks in.
PRESETS: dict[str, dict[str, Any]] = {
    "digits": {
        "data": "digits",
        "model": "mlp",
        "clients": 12,
        "imbalance": 20,
        "alpha": 0.5,
        "rounds": 60,
        "epochs": 2,
        "lr": 0.3,
        "momentum": 0.5,
    },
    "fashion": {
        **_LONG_TAIL,
        "data": "fashion-mnist",
        "model": "mlp",
        "rounds": 60,
        "lr": 0.1,
        "momentum": 0.0,
    },
    "cifar10-cpu": {
        **_LONG_TAIL,
        "data": "cifar10",
        "model": "cnn",
        "rounds": 99,
        "lr": 0.2,
        "momentum": 0.5,
        "training.augment": "crop-flip",
        "eval_every": 10,
    },
    "cifar10-compact": {
        **_LONG_TAIL,
        "data": "cifar10",
        "model": "compact",
        "participation": 0.3,
        "rounds": 250,
        "lr": 0.1,
        "training.lr_schedule": "cosine",
        "momentum": 0.5,
        "weight_decay": 0.001,
        "training.augment": "crop-flip",
        "eval_every": 50,
        "scoring.window": 3,
    },
    "cifar10-resnet8": {
        **_LONG_TAIL,
        "data": "cifar10",
        "model": "resnet8",
        "model.widths": [64, 128, 256],
        "clients": 20,
        "partition.equal_sizes": True,
        "participation": 0.4,
        "rounds": 200,
        "epochs": 10,
        "lr": 0.1,
        "momentum": 0.0,
        "training.augment": "crop-flip",
    },
    "cifar10-paper": {
        **_LONG_TAIL,
        **_PAPER,
        "data": "cifar10",
        "model": "resnet18",
        "training.augment": "crop-flip",
    },
    "cifar100-paper": {
        **_LONG_TAIL,
        **_PAPER,
        "data": "cifar100",
        "model": "resnet34",
        "clients": 20,
        "training.augment": "crop-flip",
    },
    "ptbxl-paper": {**_LONG_TAIL, **_PAPER, "data": "ptb-xl", "model": "resnet1d", "alpha": 0.1},
}

KIND_DEFAULTS: dict[str, dict[str, Any]] = {
    "table": {"model": "mlp", "rounds": 100, "lr": 0.1},
    "image": {"model": "cnn", "rounds": 60, "lr": 0.1, "momentum": 0.5},
    "signal": {"model": "resnet1d", "rounds": 60, "lr": 0.05, "momentum": 0.5},
}

#: These replace a kind's defaults when the model is a pretrained backbone.
FROZEN_DEFAULTS = {"rounds": 60, "lr": 0.02}
FINE_TUNING_DEFAULTS = {"rounds": 20, "lr": 0.001, "momentum": 0.5}
ADAPTER_DEFAULTS = {"rounds": 20, "lr": 0.02, "momentum": 0.5, "batch_size": 16}

#: Used when the data has no clients of its own and nothing else was asked for.
SIMULATED_CLIENTS = {"clients": 10, "alpha": 0.5}

DEFAULT_PRESET = "digits"
DEFAULT_SEEDS = 4


def shipped_experiments() -> list[str]:
    """Return the names of the comparison configs inside the package."""
    return sorted(path.stem for path in EXPERIMENTS.glob("*.toml"))
