"""Small data sets, and short ways to run things."""

import csv
import io
import itertools
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fedtail
from fedtail.api.planning import one_spec
from fedtail.cli.app import main
from fedtail.config.layers import read_options
from fedtail.hardware import repeatable
from fedtail.methods.views import Answers, Client, Server, Step, Task
from fedtail.rounds.items import TRAINED_MODEL
from fedtail.rounds.statistics import Upload
from fedtail.runs.prepare import prepare, split_for
from fedtail.store import model_file
from fedtail.sums.statistic import under

TESTS = Path(__file__).parent
COMMAND = [sys.executable, "-m", "fedtail"]
#: Options for a digits run that takes a fraction of a second.
QUICK = {"rounds": 4, "clients": 5, "epochs": 1, "method": "fedavg", "device": "cpu"}

_numbers = itertools.count()


def run(**options):
    """A run in a folder of its own. It uses digits unless `data` is given."""
    base = {"method": "fedavg", "rounds": 4, "device": "cpu"} if "data" in options else QUICK
    return fedtail.run(**{**base, "out": f"run-{next(_numbers)}", **options})


def compare(**options):
    return fedtail.compare(
        **{**QUICK, "rounds": 2, "seeds": 2, "workers": 1, "out": "c", **options}
    )


def prepared(**options):
    spec = one_spec(read_options(None, {"method": "fedavg", "device": "cpu", **options}), "run")
    return prepare(spec, split_for(spec), lambda event: None)


@contextmanager
def federation(**options):
    """A loop of rounds that a test can step through."""
    with repeatable():
        ready = prepared(**options)
        with closing(ready.sites(1, Path.cwd(), lambda event: None)) as sites:
            yield ready.setup.learner.loop(ready.federation(sites))


def uploads(running):
    """The model that each client of a `federation` trained in its last round."""
    upload, job = Upload(running.state.round), running.job
    sent = running.federation.transport.exchange([upload], job.order, everyone=True)
    return {reply.site: job.packing.unpack(under(TRAINED_MODEL, reply.summed)) for (reply,) in sent}


def without_column_histograms():
    """Runs scale by plain means and deviations, as they do if some site allows no histograms."""
    return mock.patch("fedtail.agreement.description.screened_columns", return_value=0)


def environment():
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "COLUMNS": "100"}


def flags(**options):
    return [text for k, v in options.items() for text in (f"--{k.replace('_', '-')}", str(v))]


def start(*arguments, **options):
    """The command in a process of its own."""
    return subprocess.Popen(
        [*COMMAND, *arguments],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return found


def warned(recorded):
    """The words of all the recorded warnings that are fedtail's."""
    return " ".join(str(w.message) for w in recorded if w.category is fedtail.FedtailWarning)


def rows(path):
    with Path(path).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_run(one, other):
    for name in ("model.safetensors", "metrics.csv", "clients.csv", "predictions.csv"):
        assert (Path(one) / name).read_bytes() == (Path(other) / name).read_bytes(), name
    for key in ("final", "settled", "best", "bytes", "samples_trained"):
        assert summary(one)[key] == summary(other)[key], key


def snapshot(folder):
    """Every file's bytes and time of change."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def write_csv(path, header, body):
    with Path(path).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *body])
    return str(path)


def blobs(sites, path="blobs.csv", features=6, spread=3.0):
    """Options for a CSV of Gaussian classes. `sites` maps a client to {class: samples}."""
    rng = np.random.default_rng(0)
    classes = sorted({name for counts in sites.values() for name in counts})
    body = [
        [
            site,
            name,
            *np.round(
                spread * np.eye(features)[classes.index(name)] + rng.normal(size=features), 4
            ),
        ]
        for site, counts in sites.items()
        for name, count in counts.items()
        for _ in range(count)
    ]
    header = ["site", "y", *(f"x{index}" for index in range(features))]
    return {"data": write_csv(path, header, body), "label": "y", "client_column": "site"}


def write_idx(folder, train, test, side=8, classes=3):
    """An IDX folder in which class c lights up row c of the image."""
    folder, rng = Path(folder), np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for prefix, each in (("train", train), ("t10k", test)):
        labels = np.tile(np.arange(classes, dtype=np.uint8), each)
        images = rng.integers(0, 60, (len(labels), side, side), dtype=np.uint8)
        images[np.arange(len(labels)), labels % side] = 250
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
    return str(folder)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def step(logits, labels, counts=None, **given):
    """A hand-made training step."""
    logits = logits if isinstance(logits, torch.Tensor) else tensor(logits).requires_grad_()
    fields = {
        "inputs": None,
        "labels": torch.tensor(labels),
        "mask": torch.ones(len(labels), dtype=torch.float64),
        "random": None,
        "counts": counts and tensor(counts),
        "announced": {},
        "features": None,
        "logits": logits,
        "parameters": {},
        "received": {},
        "extras": {},
    }
    return Step(**fields | given)


def server(sizes, classes=2, features=2, counts=None, round=1, state=None, tail=None, **given):
    """A hand-made view of the server, with equal weights so far."""
    task = Task(tuple(map(str, range(classes))), sizes, features, counts and torch.tensor(counts))
    fields = {
        "model": {},
        "parameters": (),
        "weights": dict.fromkeys(sizes, 1 / len(sizes)),
    } | given
    tail = tail and torch.tensor(tail)
    state = {} if state is None else state
    return Server(task, round, state, tail=tail, rng=np.random.default_rng(round), **fields)


def asking(ask, samples, classes, **given):
    """A hand-made server whose one client has so many samples, and answers `ask(announced)`."""

    def query(announced, rows, clients):
        answers = Answers(ask(announced))
        answers.contributors = ("a",)
        return answers

    return server({"a": samples}, classes, _query=query, **given)


def client(features, labels, classes, head=None, tail=None, announced=None):
    """A hand-made view of a client whose backbone gives these features."""
    labels = torch.as_tensor(labels)
    return Client(
        labels=labels,
        counts=labels.bincount(minlength=classes).double(),
        tail=tail and torch.tensor(tail),
        announced=announced or {},
        head=head,
        features=lambda which=slice(None): features[which],
        state={},
        trained={},
        _rng=lambda: np.random.default_rng(0),
    )


def patients(rows=120):
    """A table with a column of every type. The marker is never measured at one site."""
    rng = np.random.default_rng(0)
    label = rng.choice(["healthy", "asthma", "rare"], rows, p=[0.6, 0.25, 0.15])
    site = rng.choice(["north", "south", "zürich"], rows)
    days = pd.to_timedelta(rng.integers(0, 900, rows), "D")
    marker = (rng.normal(1500, 200, rows) + 900 * (label == "rare")).round(1)
    return pd.DataFrame(
        {
            "patient_id": [f"p{number}" for number in rng.integers(0, rows // 2, rows)],
            "site": site,
            "lung volume": (rng.normal(3, 0.3, rows) - (label == "asthma")).round(2),
            "marker": np.where(site == "south", np.nan, marker),
            "smoker": rng.random(rows) < 0.3,
            "town": rng.choice(np.array(["bern", "genève", None]), rows),
            "visit": pd.Timestamp("2020-01-01") + days,
            "diagnosis": label,
        }
    )


PATIENTS = {"label": "diagnosis", "client_column": "site"}


def command(*arguments):
    """The command, in this process. Gives its exit code, standard output and standard error."""
    out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["fedtail", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return stop.value.code, out.buffer.getvalue().decode(), errors.buffer.getvalue().decode()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def rates(scores):
    """Each class's scores, without those that need histograms."""
    counted = ("support", "recall", "precision", "specificity")
    return {name: {key: own[key] for key in counted} for name, own in scores["per_class"].items()}


def at_stored_mix(folder, **options):
    """Open a model at the class mix that its logits assume, as its file states it."""
    metadata, _ = model_file.load(folder)
    client = options.get("client")
    has_own_mix = client is not None and len(metadata.class_mix) > 1
    mix = metadata.class_mix[metadata.clients.index(client) if has_own_mix else 0]
    return fedtail.load(folder, class_mix=dict(zip(metadata.classes, mix, strict=True)), **options)
