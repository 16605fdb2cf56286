"""Each study is a list of `fedtail.compare` calls that grow one comparison."""

from pathlib import Path
from typing import Any

RIVALS = ["crepa+ci", "fedgrab", "creff", "ccvr", "balanced-softmax"]
CONTEST = ["fedavg", "fedtail", *RIVALS]
BASELINES = ["fedprox", "gcl", "disa", "fedper", "focal", "ldam", "fedlc", "tau-norm"]
NO_COUNTS = "balanced-softmax+server-momentum(smoothing=0.8)"
#: `fedtail`, built up a part at a time.
ABLATION = ["logit-adjust(tau=1.15)", "logit-adjust(tau=1.15)+server-momentum(smoothing=0.8)"]
REFERENCES = ["local", "balanced-softmax+local", "pooled", "fedtail+pooled"]

Study = list[dict[str, Any]]


def studies(cifar10: str, fashion: str, tables: Path, ptbxl: str) -> dict[str, Study]:
    def study(data: dict[str, Any], *calls: tuple[list[str], int]) -> Study:
        return [data | {"method": methods, "seeds": seeds} for methods, seeds in calls]

    def table(name: str, label: str) -> dict[str, Any]:
        return {"data": tables / f"{name}.csv", "label": label, "client_column": "site"}

    on_fashion = {"preset": "fashion", "data": fashion}
    on_cifar = {"preset": "cifar10-cpu", "data": cifar10}
    return {
        "digits": study({}, ([*CONTEST, *ABLATION, NO_COUNTS], 3)),
        "fashion": study(
            on_fashion,
            (["fedavg", "uniform", "crepa", "fedtail"], 5),
            ([*RIVALS, *BASELINES], 3),
            ([*ABLATION, NO_COUNTS], 1),
        ),
        "fashion-type3": study(
            on_fashion | {"local_imbalance": 100}, (["fedavg", "fedper", "fedtail"], 1)
        ),
        "fashion-audit": study(on_fashion | {"audit_every": 5}, (["influence", "ci"], 1)),
        "cifar10": study(on_cifar, (["fedavg", "fedtail"], 2), (RIVALS, 1)),
        "cifar10-audit": study(on_cifar | {"audit_every": 10}, (["influence", "ci"], 1)),
        "covertype": study(table("covertype", "cover_type"), ([*CONTEST, *REFERENCES], 3)),
        "heart-disease": study(table("heart-disease", "severity"), (CONTEST, 3)),
        "ptb-xl": study({"data": ptbxl}, (CONTEST, 1)),
    }
