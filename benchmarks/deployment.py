"""Rehearse three methods on Flower: do they end as the simulator does, and what do rounds cost?

python benchmarks/deployment.py covertype.csv
"""

import argparse
from pathlib import Path

import pandas as pd
from safetensors.torch import load_file

import fedtail
from fedtail.api.deploy import rehearse

#: Enough rounds for a drop, for momentum, and for state that a site must keep.
ROUNDS = {"crepa+ci": 3, "fedtail": 2, "fedgrab": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("covertype")
    parser.add_argument("--work", type=Path, default=Path("runs/deployment"))
    given, found = parser.parse_args(), []
    for method, rounds in ROUNDS.items():
        options = {"data": given.covertype, "label": "cover_type", "client_column": "site"}
        options |= {"method": method, "rounds": rounds, "eval_every": 9, "scoring.window": 1}
        deployed = given.work / method
        if not (deployed / "model.safetensors").exists():
            rehearse(None, options | {"out": deployed}, {})
        simulated = fedtail.run(
            **options, runtime="general", out=given.work / f"{method} simulated"
        )
        ours, theirs = (
            load_file(path / "model.safetensors") for path in (deployed, simulated.path)
        )
        gap = max(float((ours[name] - theirs[name]).abs().max()) for name in theirs)
        print(f"{method}: the largest difference from the simulator's weights is {gap}")
        found.append(pd.read_csv(deployed / "exchanges.csv").assign(method=method, weight_gap=gap))
    pd.concat(found).to_csv(Path(__file__).parent / "results/deployment.csv", index=False)


if __name__ == "__main__":
    main()
