"""Federated learning on long-tailed data.

Only the names in `__all__` are public. They are imported on first use, so that `fedtail --help`
does not wait for torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from fedtail.api.estimator import FedtailClassifier
    from fedtail.api.training import compare, run
    from fedtail.errors import FedtailError, FedtailWarning
    from fedtail.methods.part import Part
    from fedtail.methods.views import Batch, Client, Server, Step, Task
    from fedtail.serving.opening import load

__all__ = [
    "Batch",
    "Client",
    "FedtailClassifier",
    "FedtailError",
    "FedtailWarning",
    "Part",
    "Server",
    "Step",
    "Task",
    "compare",
    "load",
    "run",
]

_HOMES = {
    "compare": "api.training",
    "load": "serving.opening",
    "run": "api.training",
    "FedtailClassifier": "api.estimator",
    "FedtailError": "errors",
    "FedtailWarning": "errors",
    "Part": "methods.part",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("fedtail")
    if name not in __all__:
        raise AttributeError(f"module 'fedtail' has no attribute {name!r}")
    return getattr(_import_module(f"fedtail.{_HOMES.get(name, 'methods.views')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
