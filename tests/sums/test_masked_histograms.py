"""Under masks the columns' histograms are summed in two steps, and must come out the same."""

import numpy as np
import pandas as pd
import pytest
from support import prepared

RNG = np.random.default_rng(0)
NUMBERS = {
    "dose": np.where(RNG.random(200) < 0.05, 9999, RNG.normal(5, 1, 200).round(2)),
    "change": RNG.normal(size=200) * 1e-3,
}
KINDS = {"kind": RNG.choice(["x", "y"], 200)}


@pytest.mark.parametrize("columns", [KINDS | NUMBERS, KINDS], ids=["numbers", "no numbers"])
def test_masked_histograms_give_the_plain_scaling(columns, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pd.DataFrame(columns).assign(y=np.arange(200) % 2)
    options = {"data": rows, "label": "y", "clients": 3, "alpha": 100, "method": "direct"}
    plain = prepared(**options).setup.schema.preprocessing
    masked = prepared(**options, secure=True).setup.schema.preprocessing
    assert (masked.ranges, masked.seen) == (plain.ranges, plain.seen)
    assert masked.stand_ins == plain.stand_ins
    assert [mark for _, mark, _ in masked.stand_ins] == [9999] * ("dose" in columns)
