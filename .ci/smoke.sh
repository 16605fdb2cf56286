#!/usr/bin/env bash
# The main commands on each kind of core input, in the working folder and with no extras.
set -euo pipefail
export FEDTAIL_CACHE="$PWD/cache"

fedtail example
test -s fedtail-example/run/report.html

python - <<'PYTHON'
import numpy as np
import pandas as pd

rng = np.random.default_rng(0)
label = rng.choice(["well", "ill", "rare"], 300, p=[0.6, 0.3, 0.1])
table = pd.DataFrame(
    {
        "marker": np.where(rng.random(300) < 0.03, 9999, rng.normal(size=300) + 4 * (label == "ill")),
        "ward": pd.Categorical(rng.integers(1, 4, 300)),
        "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, 300), "D"),
        "smoker": label == "rare",
        "site": rng.choice(["north", "south"], 300),
        "y": label,
    }
)
table.to_csv("t.csv", index=False)
table.to_parquet("t.parquet")
table.to_excel("t.xlsx", index=False)
table.to_stata("t.dta", write_index=False)
PYTHON

roles=(--label y --client-column site)
fedtail run --data t.csv "${roles[@]}" --out direct
fedtail run --data t.parquet "${roles[@]}" --method crepa+ci --rounds 3 --folds 2 --subgroup seen --out paper
fedtail partition --data t.dta "${roles[@]}" --set data.missing=marker=9999
fedtail predict direct t.xlsx --coverage 0.8 --calibrated --out predictions.csv
fedtail evaluate direct t.parquet --json |
  python -c "import json, sys; assert json.load(sys.stdin)['balanced'] > 0.9"
fedtail compare --method fedtail --method direct --rounds 2 --seeds 1 --out digits
fedtail run --secure --method fedavg --rounds 1 --clients 3 --out secure
fedtail explain paper
fedtail report paper
python -c "
import fedtail, pandas
table = pandas.read_csv('t.csv')
labels = table.pop('y')
assert fedtail.FedtailClassifier().fit(table, labels).score(table, labels) > 0.9"
