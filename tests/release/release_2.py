"""The runs in `release-2-runs`, and how release 2 wrote them. They must never be written again.

As a script it takes a folder to write to, and needs `tests` on PYTHONPATH.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import made_up
import numpy as np
import tomli_w
from findings import write_encoder
from sites import DirectLink, deploy, serve
from support import at_stored_mix
from write_fixtures import interrupt_at

import fedtail

SCHEMA = {
    "classes": ["a", "b", "c"],
    "columns": {
        "x": {"range": [0, 3]},
        "gappy": {"range": [80, 115], "may_be_empty": True},
        "kind": {"categories": ["p", "q", "r"]},
    },
}
_TABLE = {"label": "y", "client_column": "site"}
_LINEAR = "direct(features=8, forest=false)"
#: Between them, these parts keep state at the server and at the clients.
STATEFUL = _TABLE | {
    "method": "fedyoyo(strong=noise)+scaffold+moon+fedadam+with-direct(features=8, forest=false)",
    "rounds": 4,
    "eval_every": 1,
    "device": "cpu",
    "set": {"model.widths": [4], "training.precision": "float64"},
}


def signals():
    """Two channels of 32 steps, in which class c has c + 1 waves."""
    labels = np.array([0, 0, 0, 1, 1, 2])[np.arange(60) % 6]
    phases = np.arange(120).reshape(60, 2, 1) + np.arange(32) * (labels[:, None, None] + 1) / 5
    return np.sin(phases).astype(np.float32), labels


def noted_findings():
    """The table with two labels that can come together, and a note."""
    table = made_up.table()
    table["dx_1"] = (table["y"] != "a").astype(int)
    table["dx_2"] = (table["kind"] == "q").astype(int)
    table["note"] = table.pop("y").map({"a": "calm today", "b": "cough", "c": "fever cough"})
    return table


def finished_runs():
    """Return each finished run's data and options, by its folder."""
    table = made_up.table()
    text = {"text": "note", "text_model": "encoder", "set": {"data.word_buckets": 8}}
    labels = {"method": _LINEAR, "label": "dx_*", "client_column": "site"}
    compact = {"model": "compact", "rounds": 2, "set": {"model.widths": [2] * 4}}
    return {
        "forest": (table, _TABLE | {"method": "direct(features=8)", "subgroup": "kind"}),
        "folds": (table, _TABLE | {"method": _LINEAR, "folds": 2}),
        "private": (table, _TABLE | {"epsilon": 8, "secure": True, "schema": "schema.toml"}),
        "personal": (table, _TABLE | {"method": "fedloge", "rounds": 2, "model": "linear"}),
        "signals": (signals(), {"method": "direct(features=40)", "clients": 2}),
        "images": (made_up.images(), compact | {"method": "fedtail+with-direct(features=36)"}),
        "labels": (noted_findings(), text | labels),
    }


def probabilities(name):
    """Return what a finished run's model makes of its first samples."""
    data, _ = finished_runs()[name]
    inputs = data[0] if isinstance(data, tuple) else data
    options = {"labels": {"network": "encoder"}, "personal": {"client": "south"}}.get(name, {})
    return at_stored_mix(name, **options).predict_proba(inputs[:6])


def private_sites():
    made_up.write_site_tables("d/sites")
    return DirectLink(sorted(Path("d/sites").glob("*.toml")))


def write_all():
    Path("encoder").mkdir()
    write_encoder(Path("encoder"))
    Path("schema.toml").write_text(tomli_w.dumps(SCHEMA))
    found = {}
    for name, (data, options) in finished_runs().items():
        fedtail.run(data=data, **options, device="cpu", out=name)
        found[name] = np.float64(probabilities(name)).round(7).tolist()
    Path("probabilities.json").write_text(json.dumps(found) + "\n")

    with suppress(KeyboardInterrupt):
        fedtail.run(data=made_up.table(), **STATEFUL, out="interrupted", callback=interrupt_at(3))
    fedtail.run(data=made_up.table(), **STATEFUL, out="whole")
    shutil.move("whole/model.safetensors", "interrupted-whole.safetensors")
    shutil.rmtree("whole")

    sites = [word for site in made_up.SITES for word in ("--site", site)]
    private = ["--method", "direct", "--epsilon", "1", "--schema", "schema.toml"]
    deploy("init", "--out", "d", "--label", "y", *private, *sites)
    serve(private_sites(), "deployed", sites=made_up.SITES, timeout=60)

    for pattern in ("report.html", "model_card.md", "*.lock", "d/sites/*.csv", "d/**/*.log"):
        for path in Path().rglob(pattern):
            path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_all()
