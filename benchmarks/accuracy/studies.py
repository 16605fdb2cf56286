"""Each study is a list of runs. Studies on the same data share a results file, and its runs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import TEST, Array, Dataset
from fedtail.data.read import sources
from fedtail.data.split.partition import profile
from fedtail.methods.method import compose

SEEDS = range(3)
TEN_SEEDS = range(10)
PAPER = ["fedavg", "fedprox", "creff", "gcl", "fedgrab", "crepa"]
GRID = [*PAPER, *(f"{m}+ci" for m in PAPER), "uniform", "random-drop", "influence", "fedtail"]
OURS = ["direct", "fedtail"]
RIVALS = ["crepa+ci", "fedgrab", "creff", "ccvr", "balanced-softmax"]
CONTEST = ["fedavg", *OURS, *RIVALS]
TYPES = ["fedavg", "fedprox", "creff", "fedper", "fedtail"]
EXCLUDING = ["fedavg", "fedprox", "fedgrab"]
NO_COUNTS = "balanced-softmax+server-momentum(smoothing=0.8)"
#: `fedtail`, built up a part at a time as far as its decay and its head.
ABLATION = ["logit-adjust(tau=1.15)", "logit-adjust(tau=1.15)+server-momentum(smoothing=0.8)"]
STAGES = [*ABLATION, "fedtail", NO_COUNTS]
REFERENCES = [
    *("fedavg", "local", "pooled"),
    *("fedtail", "balanced-softmax+local", "fedtail+pooled"),
    *("direct", "direct+local"),
]
IMBALANCES, ALPHAS, TYPE_ALPHAS = (10, 50, 100), (1, 0.5, 0.1), ("iid", 1, 0.5)
LOCAL = [{"local_imbalance": imbalance} for imbalance in IMBALANCES]
#: These all divide the window of 12 rounds that their study is scored over.
PERIODS = (1, 2, 3, 6, 12)
DROPS = (2, 5, 10, 15, 20)
USUAL = {"imbalance": 100, "alpha": 0.5}
#: The point of the grid at which every round is scored, as the papers do.
EVERY_ROUND = {"imbalance": 100, "alpha": 0.1}
PRINTED = "crepa(objective=printed)"
#: In a study NAME-tuned, every method gets one search, which goes to NAME-search, and then runs
#: with the setting that it chose. These are the methods that train, on each of the smaller sets.
_TRAINED = ["fedavg", "fedtail", *RIVALS]
SMALL_SETS = {
    "digits": _TRAINED,
    "heart-disease": _TRAINED,
    "covertype": _TRAINED,
    # With 100 classes, a run of `creff` takes longer than all the others together.
    "cifar100": [method for method in _TRAINED if method != "creff"],
}
#: No test score is recorded for this seed.
SEARCH_SEED = 100
#: A momentum of 0.8 makes the server's step five times longer, so it skips the highest rate.
CANDIDATES = [
    {"lr": rate, "server_momentum": momentum}
    for rate, momentum in ((0.03, 0), (0.1, 0), (0.3, 0), (0.03, 0.8), (0.1, 0.8))
]
MOST_CHOSEN = CANDIDATES[-1]
#: The methods of the tuned study, besides `fedavg`.
NEWER = [
    *("fedetf", "fedloge", "fedlf", "rucr", "fedadam", "median", "scaffold", "feddyn", "moon"),
    *("fedyoyo(strong=noise, tau=1)", "fedyoyo"),
]
OLDER = [
    *("fedtail", "ccvr", "balanced-softmax", "crepa", PRINTED, "crepa+ci", "fedgrab", "gcl"),
    *("logit-adjust", "creff", "fedlc", "ldam", "tau-norm", "focal", "fedprox", "disa"),
]
#: Other options and schedules for the newer methods that trail `fedavg`, on validation data.
_LONG_EPOCHS = {"lr": 0.03, "server_momentum": 0, "epochs": 5}
PROBES = [
    *((method, MOST_CHOSEN) for method in ("fedavg", "moon", "moon(mu=0.1)", "moon(mu=5)")),
    *((method, MOST_CHOSEN) for method in ("fedyoyo", "fedyoyo(tau=1)")),
    *((method, MOST_CHOSEN) for method in ("fedyoyo(weight=0)", "fedyoyo(strong=noise)")),
    *((method, _LONG_EPOCHS) for method in ("fedavg", "scaffold", "feddyn", "moon")),
]
RECORD = "fedtail+with-direct"
#: The record's rivals on `compact`. Its own network takes the setting of `fedtail`.
ON_COMPACT = ["fedavg", "crepa+ci", "fedyoyo"]
#: At the usual point, these have every round scored, with and without `ci`.
STEADIED = ["fedavg", "crepa"]
CLIP2FL = "clip2fl(resolution=144)"
#: The methods that train on the server's own images, each with its baseline.
AT_SERVER = {
    "server-fine-tune": "fedavg",
    "server-fine-tune(served_only=true)": "fedavg",
    "fedic": "server-fine-tune",
}
_CONTROLS = ["uniform", "random-drop", PRINTED, "creff"]


def _plain_and_with_ci(methods: list[str]) -> list[str]:
    """Return each method, followed by the same with `ci`."""
    return [name + more for name in methods for more in ("", "+ci")]


_CURVES = _plain_and_with_ci(STEADIED)


@dataclass(frozen=True)
class Run:
    #: The results file, which also decides the data and the training.
    file: str
    method: str
    seed: int
    #: Keywords of `fedtail.run` that set this run apart from others in its file.
    setting: dict[str, Any] = field(default_factory=dict)
    #: Whether it leaves out the clients that the same method with `ci` dropped most.
    excluding: bool = False

    @property
    def key(self) -> tuple[str, str, int]:
        return described(self.setting), self.method + ", excluding" * self.excluding, self.seed

    @property
    def source(self) -> "Run":
        return replace(self, method=f"{self.method}+ci", excluding=False)


def described(setting: Mapping[str, Any]) -> str:
    """Return a setting as the results files write it."""
    return " ".join(f"{name}={value}" for name, value in setting.items())


def with_server_momentum(method: str, momentum: float) -> tuple[str, dict[str, float]]:
    """Return the method and the options that give it this momentum, and as much smoothing.

    A method that has a server step of its own gets them there.
    """
    steps = [name for name, part in compose(method).parts.items() if part.slot == "server step"]
    if not steps:
        steps = ["server-momentum"]
        method += "+server-momentum"
    return method, {f"{steps[0]}.{option}": momentum for option in ("momentum", "smoothing")}


def chosen(method: str, searched: Iterable[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Return the candidate with the best balanced validation accuracy, once all have been tried."""
    trained = method.removesuffix("+with-direct")
    rows = {row["setting"]: row for row in searched if row["method"] == trained}
    if any(described(candidate) not in rows for candidate in CANDIDATES):
        return None

    def merit(candidate: dict[str, Any]) -> float:
        row = rows[described(candidate)]
        return float(row["validation_balanced"]) if row["status"] == "finished" else -1.0

    return max(CANDIDATES, key=merit)


def options(run: Run, places: dict[str, str]) -> dict[str, Any]:
    """The keywords of `fedtail.run`. `places` says where each data set is."""

    def table(name: str, label: str) -> dict[str, Any]:
        return {
            "data": f"{places['tables']}/{name}.csv",
            "label": label,
            "client_column": "site",
        }

    fashion = {"preset": "fashion", "data": places["fashion"]}
    cifar10 = {"preset": "cifar10-cpu", "data": places["cifar10"]}
    compact = cifar10 | {"preset": "cifar10-compact", "eval_every": 1000}
    validation = {"data.validation_per_class": 200}
    usual_protocol = fashion | {"clients": 20, "participation": 0.4, "eval_every": 60}
    usual_protocol |= {"set": {"partition.equal_sizes": True, "scoring.window": 3} | validation}
    short_protocol = {"clients": 20, "participation": 0.4, "rounds": 50, "epochs": 3}
    short_protocol |= {"lr": 0.05, "eval_every": 50, "set": {"scoring.window": 3}}
    frozen = {"model": "facebook/dinov2-small", "clients": 20, "alpha": 0.5}
    frozen |= {"set": {"model.resolution": 70}}
    has_curve = run.setting == USUAL and run.method in _CURVES and not run.excluding
    scores_every_round = has_curve or run.setting == EVERY_ROUND
    by_file: dict[str, dict[str, Any]] = {
        "digits": {},
        "fashion": fashion | ({"eval_every": 1} if scores_every_round else {}),
        "fashion-period": fashion | {"set": {"scoring.window": 12}},
        "fashion-audit": fashion | {"audit_every": 5},
        "fashion-tuned": usual_protocol,
        "fashion-search": usual_protocol,
        "cifar10": cifar10,
        "cifar10-tuned": compact,
        "cifar10-search": compact | {"rounds": 50, "set": validation},
        "cifar10-audit": cifar10 | {"audit_every": 10},
        "cifar10-teachers": cifar10 | short_protocol,
        "cifar100": frozen,
        # `ccvr` refits its head on every scored round, which is slow with 100 classes.
        "cifar100-tuned": frozen | {"eval_every": 60, "set": frozen["set"] | {"scoring.window": 3}},
        "covertype": table("covertype", "cover_type"),
        "heart-disease": table("heart-disease", "severity"),
        "ptb-xl": {"data": places["ptbxl"]},
        "heartbeats": {"data": places["heartbeats"]},
    }
    for name in SMALL_SETS:
        by_file.setdefault(f"{name}-tuned", by_file[name])
        by_file[f"{name}-search"] = by_file[f"{name}-tuned"] | {"validation": 0.2}
    data = cifar100_lt(places["cifar100"]) if run.file.startswith("cifar100") else {}
    if run.file == "cifar10-teachers":
        data = cifar10_lt_and_server(places["cifar10"], places["cifar100"])
    keywords = by_file[run.file] | data | run.setting | {"method": run.method, "seed": run.seed}
    if "server_momentum" in keywords:
        method, server_step = with_server_momentum(run.method, keywords.pop("server_momentum"))
        keywords |= {"method": method, "set": keywords.get("set", {}) | server_step}
    return keywords


@cache
def cifar100_lt(place: str) -> dict[str, Any]:
    """Each class's first images, at IF 100. All seeds share them, and so their features."""
    whole = sources.load(Data(source=place))
    sizes = profile(500, len(whole.classes), 100, "exponential")
    test, names = whole.sides == TEST, np.array(whole.classes)[whole.labels]
    rows = {"data": _first_images(whole, sizes), "test_data": test}
    return {name: (whole.inputs[own], names[own]) for name, own in rows.items()}


@cache
def cifar10_lt_and_server(cifar10: str, cifar100: str) -> dict[str, Any]:
    """Return CIFAR-10-LT at IF 100 with the server's images, as FedIC's paper divides them.

    The server has the first 100 images of each class, and the long tail is cut from the rest.
    Its unlabelled images are 50 of each class of CIFAR-100. All seeds share the images, and so a
    teacher's logits.
    """
    whole = sources.load(Data(source=cifar10))
    test, names = whole.sides == TEST, np.array(whole.classes)[whole.labels]
    at_server = _first_images(whole, [100] * 10)
    long_tail = profile(4900, 10, 100, "exponential")
    at_clients = _first_images(whole, long_tail, skipped=100)
    sets = {"data": at_clients, "server_data": at_server, "test_data": test}
    data = {name: (whole.inputs[own], names[own]) for name, own in sets.items()}
    other = sources.load(Data(source=cifar100))
    return data | {"server_unlabelled": other.inputs[_first_images(other, [50] * 100)]}


def _first_images(whole: Dataset, sizes: Iterable[int], skipped: int = 0) -> Array:
    """Return the positions of so many training images of each class."""
    kept = []
    for label, size in enumerate(sizes):
        rows = np.flatnonzero((whole.sides != TEST) & (whole.labels == label))
        kept.append(rows[skipped : skipped + size])
    return np.concatenate(kept)


def _runs(
    file: str, methods: list[str], *settings: dict[str, Any], seeds: Iterable[int] = SEEDS
) -> Iterator[Run]:
    for seed, setting, method in product(seeds, settings or [{}], methods):
        yield Run(file, method, seed, setting)


def _searched_and_tuned(name: str, methods: list[str], seeds: Iterable[int]) -> list[Run]:
    """Return each method's search, then runs that will take the setting that it chooses.

    `direct` has nothing to search, and runs beside them.
    """
    search = _runs(f"{name}-search", methods, *CANDIDATES, seeds=[SEARCH_SEED])
    return [*search, *_runs(f"{name}-tuned", [*methods, "direct"], seeds=seeds)]


def points(imbalances: Iterable[int], alphas: Iterable[object]) -> list[dict[str, Any]]:
    return [{"imbalance": i, "alpha": alpha} for i, alpha in product(imbalances, alphas)]


def with_ci(option: str, value: int) -> str:
    """The paper's own N = 10 is the default, which other studies have run already."""
    return "fedavg+ci" if (option, value) == ("drop", 10) else f"fedavg+ci({option}={value})"


_BY_DROP = [with_ci("drop", clients) for clients in DROPS]
_BY_PERIOD = [with_ci("period", rounds) for rounds in PERIODS]

STUDIES: dict[str, list[Run]] = {
    "digits": [*_runs("digits", ["fedavg", *STAGES])],
    "ablation": [*_runs("fashion", ["fedavg", *STAGES], USUAL)],
    "fashion-tuned": _searched_and_tuned("fashion", ["fedavg", *NEWER, *OLDER], TEN_SEEDS),
    "probes": [Run("fashion-search", method, SEARCH_SEED, setting) for method, setting in PROBES],
    "cifar10-tuned": [
        *_runs("cifar10-search", ["fedtail"], *CANDIDATES, seeds=[SEARCH_SEED]),
        *_searched_and_tuned("cifar10", ON_COMPACT, range(2)),
        *_runs("cifar10-tuned", [RECORD], seeds=range(2)),
        *_runs("cifar10-tuned", ["fedavg"], MOST_CHOSEN, seeds=range(2)),
    ],
    **{
        f"{name}-tuned": _searched_and_tuned(name, methods, SEEDS)
        for name, methods in SMALL_SETS.items()
    },
    "verdicts": [*_runs("fashion", [*_CURVES, *_CONTROLS], USUAL, seeds=TEN_SEEDS)],
    "grid": [*_runs("fashion", GRID, *points(IMBALANCES, ALPHAS))],
    "sweeps": [
        *_runs("fashion", ["fedavg", *_BY_DROP], USUAL, seeds=TEN_SEEDS),
        *_runs("fashion-period", ["fedavg", *_BY_PERIOD], seeds=TEN_SEEDS),
    ],
    "exclusion": [
        *_runs("fashion", _plain_and_with_ci(EXCLUDING), USUAL, seeds=TEN_SEEDS),
        *(
            replace(run, excluding=True)
            for run in _runs("fashion", EXCLUDING, USUAL, seeds=TEN_SEEDS)
        ),
    ],
    "types": [*_runs("fashion", TYPES, *points((1, *IMBALANCES), TYPE_ALPHAS), *LOCAL)],
    "fashion-audit": [*_runs("fashion-audit", ["influence", "ci"])],
    "cifar10": [*_runs("cifar10", ["fedavg", "crepa", "crepa+ci", "fedgrab", "creff", "fedtail"])],
    "cifar10-audit": [*_runs("cifar10-audit", ["influence", "ci"])],
    "cifar10-teachers": [
        *_runs("cifar10-teachers", ["fedavg", "creff", *AT_SERVER, CLIP2FL], seeds=range(2))
    ],
    "cifar100": [*_runs("cifar100", ["fedavg", "crepa", "crepa+ci"])],
    "covertype": [*_runs("covertype", REFERENCES)],
    "heart-disease": [*_runs("heart-disease", ["direct+local"])],
    "ptb-xl": [*_runs("ptb-xl", [*CONTEST, "crepa"])],
    "heartbeats": [*_runs("heartbeats", OURS)],
}
