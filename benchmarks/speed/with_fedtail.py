"""The same job in fedtail, through its public API."""

import json
import os
import sys
import tempfile
from pathlib import Path

import fedtail


def main() -> None:
    folder = Path(os.environ["SPEED_JOB"])
    options = json.loads((folder / "job.json").read_text())["options"]
    with tempfile.TemporaryDirectory(dir=folder) as out:
        summary = fedtail.run(**options, method=sys.argv[1], out=out).summary
    # Unlike the peers' rates, this one includes the first round, the logs and the checkpoints.
    rate = summary["samples_trained"] / summary["seconds"]["train"]
    result = {"rate": rate, "accuracy": summary["final"]["accuracy"]}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
