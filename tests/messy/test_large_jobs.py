"""What is sent and stored grows with the job, and a job past all sense is refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from messy_tables import ROLES, clinics
from sites import NAMES, DirectLink, consortium, serve
from sklearn.metrics import confusion_matrix
from support import rows, run

from fedtail import FedtailError
from fedtail.data.targets import Target
from fedtail.hardware import choose_device
from fedtail.scoring import histograms
from fedtail.scoring.confusion import from_stored
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.sums.total import Total

pytestmark = pytest.mark.usefixtures("patient_clock")


def many_classes(classes):
    table = clinics(4 * classes).drop(columns="y")
    return table.assign(y=np.arange(len(table)) % classes, site=np.repeat(["a", "b"], 2 * classes))


@pytest.mark.slow
def test_many_classes_store_only_the_cells_in_use_and_get_a_report(reports, rendering):
    result = run(data=many_classes(1100), **ROLES, rounds=1)
    predictions = pd.read_csv(result.path / "predictions.csv")
    assert list(predictions)[-2:] == ["prediction", "probability"]
    stored = result.summary["confusion"]["test"]["all"]
    assert len(stored["counts"]) <= len(predictions)
    expected = confusion_matrix(predictions["label"], predictions["prediction"], labels=range(1100))
    np.testing.assert_array_equal(from_stored(stored, 1100).toarray(), expected)
    assert "joins 6 classes" in Path(result.path, "report.html").read_text(encoding="utf-8")


def test_real_sites_send_many_classes_confusions_as_cells():
    table = clinics(1800).drop(columns="y")
    table = table.assign(site=np.resize(NAMES, 1800), diagnosis=np.arange(1800) % 200)
    summary = serve(DirectLink(consortium("fedavg", "--rounds", "1", table=table)))
    assert sum(summary["confusion"]["test"]["all"]["counts"]) == summary["partition"]["test"]
    sent = [row for row in rows("d/sites/north/sent.csv") if row["item"] == "confusion counts"]
    assert "320,000 bytes" not in str(sent)


def test_a_large_sparse_total_stays_sparse():
    total = Total()
    for cells in ([[9999, 3]], [[3]]):
        tensor = torch.sparse_coo_tensor(
            cells, [1] * len(cells[0]), (10**9,), check_invariants=True
        )
        total.add({"counts": tensor})
    summed = total.sums["counts"].coalesce()
    assert (summed.indices().tolist(), summed.values().tolist()) == ([[3, 9999]], [2, 1])


def test_scores_are_counted_alike_in_chunks(monkeypatch):
    rng = np.random.default_rng(0)
    target, labels, stated = Target("abc"), rng.integers(0, 3, 50), rng.dirichlet([1] * 3, 50)

    def counted():
        found = ScoreEvidence.of(
            target, labels, labels, stated, np.arange(1, 4), np.arange(50) // 2
        )
        counts = [found.scores.counts, found.risks.cells, found.bundled.risks.ravel()]
        return np.concatenate([found.scores.cells, *counts])

    whole = counted()
    monkeypatch.setattr(histograms, "_CHUNK_VALUES", 30)
    np.testing.assert_allclose(counted(), whole)


def test_a_million_clients_for_300_rows_are_refused():
    with pytest.raises(FedtailError, match="for 1,000,000 clients"):
        run(data=clinics(), label="y", clients=1_000_000)


@pytest.mark.parametrize(
    ("has_cuda", "heavy", "expected"),
    [(False, True, "cpu"), (True, False, "cpu"), (True, True, "cuda")],
)
def test_auto_never_picks_mps_and_picks_cuda_for_heavy_work(has_cuda, heavy, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    assert choose_device("auto", "float32", heavy).type == expected
