"""Downloads by name, from a stand-in for Hugging Face on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from formats import pictures, write_parquet

LOAD = """
import json, sys
from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.read.sources import load
for name in sys.argv[1:]:
    try:
        print(json.dumps(list(load(Data(source=name)).classes)))
    except FedtailError as error:
        print(json.dumps(str(error)))
"""


@pytest.fixture
def hub(tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            file = tmp_path / "served" / self.path.lstrip("/").partition("?")[0]
            body = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    variables |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TQDM_POSITION": "-1",  # Makes the hub's client draw its bar without a terminal.
    }

    def load(*names):
        done = subprocess.run(
            [sys.executable, "-c", LOAD, *names],
            env=variables,
            capture_output=True,
            text=True,
            check=True,
        )
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    yield load, requests
    server.shutdown()
    server.server_close()


def test_named_sets_download_once_with_a_progress_bar(hub):
    load, requests = hub
    sets = {
        "cifar10": ("uoft-cs/cifar10", "plain_text", "img", "label"),
        "cifar100": ("uoft-cs/cifar100", "cifar100", "img", "fine_label"),
        "fashion-mnist": ("zalando-datasets/fashion_mnist", "fashion_mnist", "image", "label"),
    }
    for name, (repository, folder, *columns) in sets.items():
        for side in ("train", "test"):
            path = Path(
                "served/datasets",
                repository,
                "resolve/main",
                folder,
                f"{side}-00000-of-00001.parquet",
            )
            write_parquet(path, pictures(2, len(side)), [0, 1], [name, "other"], *columns)
    classes, progress = load(*sets)
    assert classes == [[name, "other"] for name in sets]
    assert "100%" in progress
    requests.clear()
    assert load(*sets)[0] == classes
    assert requests == []


def test_a_failed_download_says_what_to_pass_instead(hub):
    (message,), _ = hub[0]("cifar10")
    assert "Could not download cifar10" in message
    assert "--data FOLDER" in message


def test_any_image_set_by_name(hub):
    load, requests = hub
    files = [
        "README.md",
        "data/train-00000-of-00001-ab.parquet",
        "data/test-00000-of-00001-cd.parquet",
    ]
    for file, labels in zip(files[1:], ([0, 1], [-1, -1]), strict=True):
        images = [pictures(1, side=8)[0], pictures(1, side=12)[0]]
        write_parquet(
            Path("served/datasets/lab/leaves/resolve/main", file), images, labels, ["ash", "elm"]
        )
    listed = Path("served/api/datasets/lab/leaves/tree/main")
    listed.parent.mkdir(parents=True)
    listed.write_text(
        json.dumps([{"type": "file", "path": f, "size": 1, "oid": "0"} for f in files])
    )
    assert load("lab/leaves")[0] == [["ash", "elm"]]
    requests.clear()
    (again, mistyped), _ = load("lab/leaves", "lab/leaves.csv")
    assert (again, requests) == (["ash", "elm"], [])
    assert "There is no file" in mistyped
