"""The wrapper, on hand-made replies."""

import pytest
import torch

from fedtail import FedtailError

pytest.importorskip("flwr")
from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedtail.flower import TailStrategy


def model(head):
    return ArrayRecord({"body.weight": torch.ones(2, 2), "out.weight": torch.tensor(head)})


def reply(node, content):
    about = Metadata(1, "", node, 0, "", "", 0.0, 1e12, "train")
    return Message(content=RecordDict(content), metadata=about)


def one_round(strategy, number, heads, sizes):
    strategy.configure_train(number, model([[0.0, 0.0]] * 2), ConfigRecord(), None)
    replies = [
        reply(node, {"arrays": model(head), "metrics": MetricRecord({"num-examples": size})})
        for node, (head, size) in enumerate(zip(heads, sizes, strict=True), start=2)
    ]
    return strategy.aggregate_train(number, replies)[0].to_torch_state_dict()["out.weight"]


def wrapped(method, **options):
    inner = FedAvg()
    inner.configure_train = lambda *_: []
    return TailStrategy(inner, method, tail=[1], **options)


HEADS = [[[1.0, 0.0], [1.0, 0.0]], [[1.0, 0.0], [1.0, 0.2]], [[1.0, 0.0], [-1.0, 0.0]]]


def test_the_stock_strategy_averages_with_the_new_weights():
    assert one_round(wrapped("fedavg"), 1, HEADS, [1, 1, 8])[1, 0] == pytest.approx(-0.6)
    assert one_round(wrapped("uniform"), 1, HEADS, [1, 1, 8])[1, 0] == pytest.approx(1 / 3)
    broken = [*HEADS[:2], [[torch.nan, 0.0], [0.0, 0.0]]]
    assert one_round(wrapped("uniform"), 1, broken, [1, 1, 8])[1, 1] == pytest.approx(0.1)


def test_the_client_that_opposes_the_tail_loses_weight_and_is_dropped():
    strategy = wrapped("crepa+ci(period=9)", outcome=lambda arrays: 0.0)
    heads = [one_round(strategy, number, HEADS, [5, 5, 5]) for number in range(1, 10)]
    weights = {(row["round"], row["client"]): row["weight"] for row in strategy.records}
    assert weights[8, "4"] < weights[1, "4"] - 0.02
    assert [key for key, weight in weights.items() if not weight] == [(9, "4")]
    assert heads[-1][1, 0] == pytest.approx(1)
    one_round(strategy, 10, [*HEADS, HEADS[0]], [5] * 4)
    assert strategy.records[-1]["weight"] > 0


def test_y_is_the_fall_in_the_clients_evaluation_loss():
    strategy = wrapped("ci")
    for number, loss in enumerate([2.0, 1.5, 1.25, 0.0], start=1):
        one_round(strategy, number, HEADS, [5, 5, 5])
        metrics = {"metrics": MetricRecord({"num-examples": 5, "eval_loss": loss})}
        strategy.aggregate_evaluate(number, [reply(2, metrics)])
    assert [own["outcome"] for own in strategy._states["ci"]["history"]] == [None, 0.5, 0.25, None]


@pytest.mark.parametrize("method", ["fedtail", "influence", "crepa(reference=tail)", "fedprox"])
def test_parts_that_need_the_clients_help_are_refused(method):
    with pytest.raises(FedtailError, match="needs fedtail's own client"):
        wrapped(method)
