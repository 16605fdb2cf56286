"""CRePA's weights and FedLT-CI around a stock Flower strategy."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedtail.data.split.partition import group_sizes
from fedtail.errors import FedtailError, unknown
from fedtail.methods import stock_clients
from fedtail.methods.method import compose
from fedtail.methods.tail import Tail
from fedtail.methods.views import Server, Task, Tensors
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT
from fedtail.rounds.server_hooks import call, weigh
from fedtail.seeds import generator
from fedtail.sums.statistic import finite

_LOG = logging.getLogger("flwr")


class TailStrategy(Strategy):
    """Re-weights and filters the training replies, then lets `strategy` aggregate them.

    `method` takes the parts that need nothing new from clients: `crepa`, `uniform`, `ci` and
    `random-drop`. `tail` lists the tail's class indices; without it, the two fifths of classes with
    the lowest bias are taken. `head` names the last layer's weight, by default the model's last
    matrix.

    `outcome` is how `ci` observes the tail's performance Y. A function is called on the global
    model, and gives a score of which more is better. Text names a loss among the clients'
    evaluation metrics, whose fall then counts as the gain. That loss is over all classes, so only a
    function that scores the server's own tail samples gives a true tail score. With neither, `ci`
    ranks the clients by their gradients' cosines alone.

    A client's head gradient is taken as the global head minus the returned one, which equals the
    paper's gradient only under plain SGD. Each reply's `num-examples` is then replaced by its new
    weight, and dropped replies are removed. `records` holds the weights and effects. Its limits:

    - Every client still uploads, so dropping saves no traffic.
    - It needs each client's own update, so it cannot work under secure aggregation.
    - A strategy that ignores `num-examples`, such as a median, gets the drops but not the weights.
      Training metrics are averaged with the new weights.
    - Clients go by their node ids, and its state is not saved.
    """

    def __init__(
        self,
        strategy: Strategy,
        method: str = stock_clients.DEFAULT_METHOD,
        *,
        tail: Sequence[int] | None = None,
        head: str | None = None,
        outcome: Callable[[ArrayRecord], float] | str = "eval_loss",
        seed: int = 0,
    ) -> None:
        self._inner = strategy
        self._method = compose(method)
        self._tail = tail
        self._head = head
        self._outcome = outcome
        self._seed = seed
        for name, part in self._method.parts.items():
            if not stock_clients.suits_stock_clients(part):
                raise FedtailError(f"{name} needs fedtail's own client. See `fedtail deploy init`.")
        self._key = str(getattr(strategy, "weighted_by_key", "num-examples"))
        self._states: dict[str, dict[str, Any]] = {name: {} for name in self._method.parts}
        self._sizes: dict[str, int] = {}
        self._received: Tensors = {}
        self._score: float | None = None
        #: A row for each round and node, with the columns of a run's `clients.csv`.
        self.records: list[dict[str, Any]] = []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        matrices = [name for name, array in arrays.items() if len(array.shape) == 2]
        if not matrices:
            raise FedtailError("The model has no matrix that could be its head's weight.")
        head = self._head or matrices[-1]
        if head not in matrices:
            raise unknown("head", head, matrices)
        self._head = head
        self._received = {HEAD_WEIGHT: torch.tensor(arrays[head].numpy())}
        bias = head.removesuffix("weight") + "bias"
        if bias in arrays:
            self._received[HEAD_BIAS] = torch.tensor(arrays[bias].numpy())
        if callable(self._outcome):
            self._score = float(self._outcome(arrays))
        return self._inner.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        every = list(replies)
        failed = [reply for reply in every if reply.has_error()]
        answered = {
            str(reply.metadata.src_node_id): reply for reply in every if not reply.has_error()
        }
        gradients = {}
        for name in sorted(answered):
            gradient = self._gradient(name, answered[name])
            if gradient is not None:
                gradients[name] = gradient
        if not gradients:
            return self._inner.aggregate_train(server_round, failed)
        self._sizes |= {name: int(self._metrics(answered[name])[self._key]) for name in gradients}
        views = self._views(server_round, gradients)
        _, weights = weigh(self._method, self._seed, list(gradients), views)
        for name in self._method.using("update"):
            views[name].weights = weights
            call(self._method, self._seed, "update", name, views[name], {})
        columns = {key: cells for view in views.values() for key, cells in view.columns.items()}
        total = sum(self._sizes[name] for name in weights)
        for name, weight in weights.items():
            self._metrics(answered[name])[self._key] = weight * total
            row = {"round": server_round, "client": name, "weight": weight, "dropped": not weight}
            self.records.append(row | {key: cells[name] for key, cells in columns.items()})
        kept = [answered[name] for name, weight in weights.items() if weight]
        return self._inner.aggregate_train(server_round, [*kept, *failed])

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        metrics = self._inner.aggregate_evaluate(server_round, replies)
        if isinstance(self._outcome, str):
            loss = metrics.get(self._outcome) if metrics else None
            self._score = -float(loss) if isinstance(loss, int | float) else None
            if self._score is None and server_round == 1:
                self._warn_of_no_score()
        return metrics

    def summary(self) -> None:
        _LOG.info("\tfedtail's %s around %s", self._method.text, type(self._inner).__name__)
        self._inner.summary()

    def _warn_of_no_score(self) -> None:
        for name, part in self._method.parts.items():
            if stock_clients.wants_score(part):
                text = "No metric %r, so %s ranks by gradient cosines alone."
                _LOG.warning(text, self._outcome, name)

    def _metrics(self, reply: Message) -> Any:
        for record in reply.content.metric_records.values():
            if self._key in record:
                return record
        raise FedtailError(f"A training reply has no metric {self._key!r} to weigh it by.")

    def _gradient(self, name: str, reply: Message) -> torch.Tensor | None:
        """Return the received head minus the one in a reply, if that one can be used."""
        received = self._received[HEAD_WEIGHT]
        heads = [
            torch.tensor(record[self._head].numpy())
            for record in reply.content.array_records.values()
            if self._head is not None and self._head in record
        ]
        if heads and heads[0].shape == received.shape and finite(heads[:1]):
            return received - heads[0]
        _LOG.warning("Left out node %s: its %s is missing, misshapen or NaN.", name, self._head)
        return None

    def _views(self, number: int, gradients: Tensors) -> dict[str, Server]:
        classes, features = self._received[HEAD_WEIGHT].shape
        if self._tail is not None and not (self._tail and set(self._tail) <= set(range(classes))):
            raise FedtailError(f"`tail` must list class indices from 0 to {classes - 1}.")
        tail = Tail(group_sizes(classes)[1], self._tail).mask(self._received, classes)
        task = Task(tuple(map(str, range(classes))), dict(self._sizes), features)
        reports = dict.fromkeys(gradients, stock_clients.score_report(self._score))
        return {
            name: Server(
                task,
                number,
                state,
                self._received,
                (),
                tail,
                generator(self._seed, "round", name, number),
                head_gradients=gradients,
                reports=reports,
            )
            for name, state in self._states.items()
        }
