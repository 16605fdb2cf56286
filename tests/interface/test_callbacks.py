import sys
from pathlib import Path

import pytest
from support import QUICK, assert_same_run, command, compare, flags, run

import fedtail


def test_a_callback_gets_each_row_of_the_metrics():
    seen = []
    result = run(callback=seen.append, validation=0.2)
    about = {"path": result.path, "method": "fedavg", "seed": 0, "rounds": 4}
    logged = result.to_frame("rounds").to_dict("records")
    assert len(seen) == len(logged) == 8
    for given, row in zip(seen, logged, strict=True):
        assert {k: v for k, v in given.items() if v is not None} == pytest.approx(
            about | {k: v for k, v in row.items() if v == v}
        )


@pytest.mark.slow
def test_a_callback_hears_from_runs_in_other_processes():
    seen = []
    compare(callback=seen.append, seeds=4, workers=2, rounds=20, eval_every=1)
    assert sorted((own["seed"], own["round"]) for own in seen) == [
        (seed, number) for seed in range(4) for number in range(1, 21)
    ]


@pytest.mark.parametrize("start", [run, compare])
def test_a_callback_that_fails_stops_the_work_and_loses_nothing(start):
    def failing(scores):
        if scores["round"] == 3:
            raise OSError("no room")

    with pytest.raises(fedtail.FedtailError, match="A callback raised OSError: no room") as stop:
        start(callback=failing, rounds=4, out="o")
    assert isinstance(stop.value.__cause__, OSError)
    resumed = start(rounds=4, out="o")
    assert_same_run(getattr(resumed, "runs", [resumed])[0].path, run().path)


def test_tensorboard_reads_back_the_scores():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    code, _, errors = command(
        "compare", *flags(**QUICK, seeds=2, out="c", tensorboard="logs", workers=1)
    )
    assert code == 0, errors
    for own in compare(rounds=4).runs:
        logged = EventAccumulator(str(Path("logs/c", *own.path.parts[-2:]))).Reload()
        rounds = own.to_frame("rounds")
        for tag, column in (("test/balanced", "balanced"), ("test recall/1", "recall_1")):
            found = {event.step: event.value for event in logged.Scalars(tag)}
            assert found == pytest.approx(dict(zip(rounds["round"], rounds[column], strict=True)))


def test_bad_watchers_are_refused_before_training(monkeypatch):
    with pytest.raises(fedtail.FedtailError, match="callback takes a function"):
        run(callback="print", out="o")
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(fedtail.FedtailError, match="pip install tensorboard"):
        run(tensorboard="logs", out="o")
    assert list(Path().iterdir()) == []
