"""Questions to the clients, written as generators so that several can share an exchange.

A step yields what to announce and is sent the totals. `together` advances several steps at once.
"""

from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar

from torch import Tensor

from fedtail.methods.views import Tensors

Result = TypeVar("Result")
Named = Mapping[str, Tensor]
Steps = Generator[Tensors, Named, Result]
Query = Callable[[Named], Named]


def ask(question: str, arguments: Named) -> Steps[Named]:
    """Put one question to the clients, and return the totals of the exchange that carried it."""
    return (yield prefixed(question, arguments))


def together(*strands: Steps[Any]) -> Steps[list[Any]]:
    """Advance steps side by side and return their results. No two may ask the same question."""
    results: list[Any] = [None] * len(strands)
    running = dict(enumerate(strands))
    totals: Any = None
    while True:
        announced: Tensors = {}
        for index, strand in list(running.items()):
            try:
                announced |= strand.send(totals)
            except StopIteration as finished:
                results[index] = finished.value
                del running[index]
        if not running:
            return results
        totals = yield announced


def carry_out(steps: Steps[Result], query: Query) -> Result:
    """Run steps to their end, with one query for each."""
    totals: Any = None
    while True:
        try:
            announced = steps.send(totals)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        totals = query(announced)


def prefixed(prefix: str, tensors: Named) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Named) -> Tensors:
    """Return the tensors that `prefixed` put under a prefix."""
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
