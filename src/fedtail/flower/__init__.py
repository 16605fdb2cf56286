"""fedtail on Flower. It needs the `flower` extra.

`server_app` and `client_app` are what an app from `fedtail deploy init` is made of. `TailStrategy`
adds CRePA's weights and FedLT-CI to a strategy of an app that you already have.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from fedtail.flower.apps import client_app, server_app

if _TYPE_CHECKING:
    from fedtail.flower.strategy import TailStrategy

__all__ = ["TailStrategy", "client_app", "server_app"]


def __getattr__(name: str) -> object:
    # A stock SuperNode starts a process for every message, and some need no torch.
    if name == "TailStrategy":
        from fedtail.flower.strategy import TailStrategy

        return TailStrategy
    raise AttributeError(f"module 'fedtail.flower' has no attribute {name!r}")
