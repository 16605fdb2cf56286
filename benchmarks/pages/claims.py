"""The papers' claims against the results. A rule gives each verdict, so none can go stale."""

from collections.abc import Iterable, Iterator

import pandas as pd
from accuracy.studies import (
    ALPHAS,
    DROPS,
    EXCLUDING,
    IMBALANCES,
    LOCAL,
    PAPER,
    PERIODS,
    PRINTED,
    STEADIED,
    TYPE_ALPHAS,
    points,
    with_ci,
)

from fedtail.report.tables.table import difference
from pages.reading import (
    SETS,
    Setting,
    by_seed,
    change,
    interval,
    markdown,
    mean,
    tuned_change,
    values,
)

#: A score counts as kept if its interval stays above this loss.
KEPT = -0.02
GRID = points(IMBALANCES, ALPHAS)
FASHION, ON_GRID = "Fashion", "Fashion grid"
OTHERS = ("cifar10", "cifar100", "ptb-xl")

Claim = list[object]


def judged(claim: str, where: str, measure: str, found: pd.Series, least: float = 0.0) -> Claim:
    """The claim is that the figures in `found` are above `least`."""
    own = interval(found)
    if own is None or own.margin is None:
        verdict = "Too few runs"
    elif own.mean - own.margin > least:
        verdict = "**Reproduced**"
    else:
        verdict = "Not reproduced: " + (
            "contradicted" if own.mean + own.margin < least else "unclear"
        )
    return [claim, verdict, f"{where}: {measure}", difference(own), len(by_seed(found))]


def averaged(each: Iterable[pd.Series]) -> pd.Series:
    return pd.concat([*each], axis=1).dropna().mean(axis=1)


def with_intervention(methods: Iterable[str], column: str, *settings: Setting) -> pd.Series:
    """`ci`'s effect, averaged over some methods."""
    return averaged(change("fashion", f"{m}+ci", m, column, *settings) for m in methods)


def steadying(method: str) -> pd.Series:
    """`ci`'s effect on the share of rounds whose Few reaches the plain method's settled one."""
    levels = values("fashion", method, "few")

    def share_reaching(name: str) -> pd.Series:
        curves = values("fashion", name, "few_by_round").str.split(expand=True)
        return curves.astype(float).ge(levels, axis=0).mean(axis=1)

    return (share_reaching(f"{method}+ci") - share_reaching(method)).dropna()


def drops_by_cosine() -> str:
    rows = []
    for method in (f"{name}+ci" for name in STEADIED):
        columns = ("drops", "drops_of_lowest_cosine")
        drops, lowest = (values("fashion", method, column) for column in columns)
        rows.append([f"`{method}`", int(drops.sum()), int(lowest.sum()), len(drops)])
    return markdown(["Method", "Drops", "Among that round's lowest cosines", "Seeds"], rows)


def crepa() -> Iterator[Claim]:
    fashion, grid = (FASHION, "fashion", []), (ON_GRID, "fashion", GRID)
    cifar10, cifar100, ptb_xl = ((SETS[file], file, []) for file in OTHERS)
    for index, (where, file, at) in enumerate([fashion, grid, cifar10, cifar100, ptb_xl]):
        found = change(file, "crepa", "fedavg", "few", *at)
        yield judged("" if index else "CRePA lifts the tail", where, "Few over `fedavg`", found)
    found = tuned_change("fashion", "crepa", "few")
    yield judged("", "Fashion, tuned, equal sizes", "Few over `fedavg`", found)
    # CIFAR-100 has no runs of `creff`, which leads elsewhere.
    for index, (where, file, at) in enumerate([fashion, cifar10, ptb_xl]):
        found = {m: change(file, "crepa", m, "few", *at) for m in PAPER if m != "crepa"}
        best = min((m for m in found if len(found[m])), key=lambda m: found[m].mean())
        claim = "" if index else "Its tail is the best of the baselines'"
        yield judged(claim, where, f"Few over `{best}`", found[best])
    for index, (where, file, at) in enumerate([fashion, grid, cifar10]):
        found = change(file, "crepa", "fedavg", "many", *at)
        yield judged("" if index else "It keeps the head", where, "Many over `fedavg`", found, KEPT)
    found = values("fashion", "crepa", "weight_tail_correlation")
    yield judged("It favours tail-rich clients", FASHION, "correlation × 100", found)
    found = values("fashion", "crepa", "weight_tail_correlation", *GRID)
    yield judged("", ON_GRID, "correlation × 100", found)
    found = change("fashion", "crepa", "uniform", "few")
    yield judged("Its learned weights beat equal ones", FASHION, "Few over `uniform`", found)
    for claim, other in (("Equation 5 as printed lifts the tail", "fedavg"), ("", "uniform")):
        found = change("fashion", PRINTED, other, "few")
        yield judged(claim, FASHION, f"Few over `{other}`", found)


def intervention() -> Iterator[Claim]:
    two, six = "mean of two methods", "mean of six methods"
    found = with_intervention(STEADIED, "few")
    yield judged("FedLT-CI lifts the tail", FASHION, f"Few, {two}", found)
    yield judged("", ON_GRID, f"Few, {six}", with_intervention(PAPER, "few", *GRID))
    for file in OTHERS:
        yield judged("", SETS[file], "Few, on `crepa`", change(file, "crepa+ci", "crepa", "few"))
    yield judged("", FASHION, f"tail AUC, {two}", with_intervention(STEADIED, "auc_few"))
    yield judged("", ON_GRID, f"tail AUC, {six}", with_intervention(PAPER, "auc_few", *GRID))
    for claim, key in (("It keeps the head", "many"), ("It keeps the middle", "medium")):
        found = with_intervention(STEADIED, key)
        yield judged(claim, FASHION, f"{key.capitalize()}, {two}", found, KEPT)
    found = change("fashion", "fedavg+ci", "random-drop", "few")
    yield judged("It picks the right clients", FASHION, "Few over `random-drop`", found)
    found = change("fashion", "fedavg+ci", "random-drop", "few", *GRID)
    yield judged("", ON_GRID, "Few over `random-drop`", found)
    steep, mild = (with_intervention(PAPER, "few", *points([i], ALPHAS)) for i in (100, 10))
    found = (steep - mild).dropna()
    yield judged("It helps more on a steeper tail", ON_GRID, "IF 100 over 10", found)
    for index, method in enumerate(STEADIED):
        claim = "" if index else "It steadies the tail"
        measure = f"% of rounds that reach `{method}`'s settled Few"
        yield judged(claim, FASHION, measure, steadying(method))
    sent = [values("fashion", method, "bytes") for method in ("fedavg+ci", "fedavg")]
    yield judged("It cuts traffic", FASHION, "% saved", (1 - sent[0] / sent[1]).dropna())

    for name, file, option, tried in (
        ("F", "fashion-period", "period", PERIODS),
        ("N", "fashion", "drop", DROPS),
    ):
        each = [change(file, with_ci(option, n), "fedavg", "few") for n in tried]
        yield judged(f"Any {name} helps", FASHION, "Few at the worst", min(each, key=mean))
    often, seldom = (with_ci("period", PERIODS[at]) for at in (0, -1))
    found = change("fashion-period", often, seldom, "few")
    yield judged("A smaller F is better", FASHION, "Few, smallest over largest", found)
    found = averaged(change("fashion", f"{m}, excluding", m, "few") for m in EXCLUDING)
    yield judged("Excluding for good lifts the tail", FASHION, "Few, mean of three methods", found)


def benchmark() -> Iterator[Claim]:
    def fedavg(*settings: dict[str, object]) -> pd.Series:
        return values("fashion", "fedavg", "balanced", *settings)

    found = fedavg(*points([10], TYPE_ALPHAS)) - fedavg(*points([100], TYPE_ALPHAS))
    yield judged("A steeper tail costs accuracy", "Types 1, 2", "IF 10 over 100", found.dropna())
    yield judged("", "Type 3", "IF 10 over 100", (fedavg(LOCAL[0]) - fedavg(LOCAL[-1])).dropna())
    found = fedavg(*points(IMBALANCES, ["iid"])) - fedavg(*points(IMBALANCES, [0.5]))
    yield judged("So do unlike clients", "Types 1, 2", "IID over α 0.5", found.dropna())
    found = change("fashion", "fedprox", "fedavg", "balanced", *points([1], TYPE_ALPHAS))
    yield judged("FedProx leads on balanced data", "IF 1", "`fedprox` over `fedavg`", found)
    tailed = points(IMBALANCES, TYPE_ALPHAS)
    found = change("fashion", "fedavg", "fedprox", "balanced", *tailed)
    yield judged("FedProx trails on a long tail", "Types 1, 2", "`fedavg` over `fedprox`", found)
    for claim, where, at in (("CReFF leads", "Types 1, 2", tailed), ("", "Type 3", LOCAL)):
        found = change("fashion", "creff", "fedavg", "balanced", *at)
        yield judged(claim, where, "`creff` over `fedavg`", found)
    for claim, key, score in (
        ("Personalisation helps", "balanced", "on all classes"),
        ("", "personal_mean", "at each client's mix"),
    ):
        found = change("fashion", "fedper", "fedavg", key, *LOCAL)
        yield judged(claim, "Type 3", f"`fedper` over `fedavg`, {score}", found)


HEADER = ["Claim", "Verdict", "Measure", "Points", "Seeds"]
TABLES = {
    f"claims-{claims.__name__}": lambda claims=claims: markdown(HEADER, claims(), names=3)
    for claims in (crepa, intervention, benchmark)
} | {"drops-by-cosine": drops_by_cosine}
