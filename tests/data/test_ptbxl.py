from pathlib import Path

import numpy as np
import pytest
from formats import write_ptbxl
from support import run

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.dataset import TEST, TRAIN, VALIDATION
from fedtail.data.read import sources
from fedtail.events import texts


def test_single_label_records_with_the_official_folds():
    folder, signals = write_ptbxl("download/ptb-xl")
    dataset = sources.load(Data(source="download"))
    assert list(dataset.classes) == ["NORM", "MI", "STTC", "CD", "HYP"]
    assert dataset.labels.tolist() == [0, 1, 2, 3, 4] * 10 + [1]
    assert dataset.sides.tolist() == [TRAIN] * 40 + [VALIDATION] * 5 + [TEST] * 5 + [TRAIN]
    np.testing.assert_allclose(dataset.inputs[3], signals[3].T / 1000, rtol=1e-6)
    assert texts(dataset.notices) == [
        "Kept 51 of 53 PTB-XL records. Left out 1 with no superclass, 1 with several superclasses."
        " --label superclasses keeps those with several."
    ]
    summary = run(data=folder, client_column="site", rounds=1).summary
    assert list(summary["partition"]["counts"]) == ["0", "1"]
    assert summary["config"]["model.name"] == "resnet1d"
    assert "1 with no site" in summary["data"]["notices"][0]
    assert summary["validation"]["final"]["per_class"]["HYP"]["support"] == 1


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".dat", lambda raw: raw[:5000]),
        (".dat", lambda raw: raw[:100] + bytes([raw[100] ^ 1]) + raw[101:]),
        (".hea", lambda raw: b"nonsense"),
        (".dat", None),
    ],
    ids=["cut", "one bit", "header", "missing"],
)
def test_a_damaged_record_is_named(suffix, damage):
    folder, _ = write_ptbxl("ptb-xl", each=1)
    file = Path(folder, f"records100/00005_lr{suffix}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(FedtailError, match=r"PTB-XL record 5 .*00005_lr"):
        sources.load(Data(source=folder))
