"""Fits written as generators, so that independent ones can share their exchanges.

A generator yields the statistics that it needs next, and is sent their totals.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from fedtail.sums.statistic import Statistic, Tensors

Result = TypeVar("Result")
Steps = Generator[list[Statistic], list[Tensors], Result]


def ask(statistic: Statistic) -> Steps[Tensors]:
    """Return a statistic's sums, in the form `sums = yield from ask(statistic)`."""
    (sums,) = yield [statistic]
    return sums


def together(*strands: Steps[Any]) -> Steps[list[Any]]:
    """Advance generators side by side, in shared exchanges, and return their results."""
    results: list[Any] = [None] * len(strands)
    answers: dict[int, Any] = dict.fromkeys(range(len(strands)))
    while True:
        asked: dict[int, list[Statistic]] = {}
        for index, sums in answers.items():
            try:
                asked[index] = strands[index].send(sums)
            except StopIteration as finished:
                results[index] = finished.value
        if not asked:
            return results
        totals = iter((yield [statistic for some in asked.values() for statistic in some]))
        answers = {index: [next(totals) for _ in some] for index, some in asked.items()}


def carry_out(
    steps: Steps[Result], exchange: Callable[[Sequence[Statistic]], list[Tensors]]
) -> Result:
    """Run a generator to its end. `exchange` gives the sums of the statistics of one step."""
    sums: Any = None
    while True:
        try:
            statistics = steps.send(sums)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        sums = exchange(statistics)
