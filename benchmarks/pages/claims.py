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
    TYPE_ALPHAS,
    points,
    with_ci,
)

from fedtail.report.tables.table import difference
from pages.reading import SETS, by_seed, change, interval, markdown, mean, values

#: A score counts as kept if its interval stays above this loss.
KEPT = -0.02
GRID = points(IMBALANCES, ALPHAS)
ON_GRID = "Fashion grid"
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


def with_intervention(column: str, *settings: dict[str, object]) -> pd.Series:
    """`ci`'s effect, averaged over the paper's six methods."""
    return averaged(change("fashion", f"{m}+ci", m, column, *settings) for m in PAPER)


def crepa() -> Iterator[Claim]:
    places = [(ON_GRID, "fashion", GRID), *((SETS[file], file, []) for file in OTHERS)]
    for index, (where, file, at) in enumerate(places):
        found = change(file, "crepa", "fedavg", "few", *at)
        yield judged("" if index else "CRePA lifts the tail", where, "Few over `fedavg`", found)
    # CIFAR-100 has no runs of `creff`, which leads elsewhere.
    for index, (where, file, at) in enumerate(own for own in places if own[1] != "cifar100"):
        found = {m: change(file, "crepa", m, "few", *at) for m in PAPER if m != "crepa"}
        best = min((m for m in found if len(found[m])), key=lambda m: found[m].mean())
        claim = "" if index else "Its tail is the best of the baselines'"
        yield judged(claim, where, f"Few over `{best}`", found[best])
    for index, (where, file, at) in enumerate(places[:2]):
        found = change(file, "crepa", "fedavg", "many", *at)
        yield judged("" if index else "It keeps the head", where, "Many over `fedavg`", found, KEPT)
    found = values("fashion", "crepa", "weight_tail_correlation", *GRID)
    yield judged("It favours tail-rich clients", ON_GRID, "correlation × 100", found)
    found = change("fashion", "crepa", "uniform", "few", *GRID)
    yield judged("Its learned weights beat equal ones", ON_GRID, "Few over `uniform`", found)


def intervention() -> Iterator[Claim]:
    six = "mean of six methods"
    yield judged("FedLT-CI lifts the tail", ON_GRID, f"Few, {six}", with_intervention("few", *GRID))
    for file in OTHERS:
        yield judged("", SETS[file], "Few, on `crepa`", change(file, "crepa+ci", "crepa", "few"))
    yield judged("", ON_GRID, f"tail AUC, {six}", with_intervention("auc_few", *GRID))
    for claim, key in (("It keeps the head", "many"), ("It keeps the middle", "medium")):
        found = with_intervention(key, *GRID)
        yield judged(claim, ON_GRID, f"{key.capitalize()}, {six}", found, KEPT)
    found = change("fashion", "fedavg+ci", "random-drop", "few", *GRID)
    yield judged("It picks the right clients", ON_GRID, "Few over `random-drop`", found)
    steep, mild = (with_intervention("few", *points([i], ALPHAS)) for i in (100, 10))
    yield judged(
        "It helps more on a steeper tail", ON_GRID, "IF 100 over 10", (steep - mild).dropna()
    )
    found = -with_intervention("few_spread", *GRID)
    yield judged("It steadies the tail", ON_GRID, "fall in Few's deviation over rounds", found)
    sent = [values("fashion", method, "bytes", *GRID) for method in ("fedavg+ci", "fedavg")]
    yield judged("It cuts traffic", ON_GRID, "% saved", (1 - sent[0] / sent[1]).dropna())

    for name, file, option, tried in (
        ("F", "fashion-period", "period", PERIODS),
        ("N", "fashion", "drop", DROPS),
    ):
        each = [change(file, with_ci(option, n), "fedavg", "few") for n in tried]
        yield judged(f"Any {name} helps", "Fashion", "Few at the worst", min(each, key=mean))
    often, seldom = (with_ci("period", PERIODS[at]) for at in (0, -1))
    found = change("fashion-period", often, seldom, "few")
    yield judged("A smaller F is better", "Fashion", "Few, smallest over largest", found)
    found = averaged(change("fashion", f"{m}, excluding", m, "few") for m in EXCLUDING)
    yield judged(
        "Excluding for good lifts the tail", "Fashion", "Few, mean of three methods", found
    )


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
    for claim, where, own in (("CReFF leads", "Types 1, 2", tailed), ("", "Type 3", LOCAL)):
        found = change("fashion", "creff", "fedavg", "balanced", *own)
        yield judged(claim, where, "`creff` over `fedavg`", found)
    for claim, key, score in (
        ("Personalisation helps", "balanced", "on all classes"),
        ("", "personal_mean", "at each client's mix"),
    ):
        found = change("fashion", "fedper", "fedavg", key, *LOCAL)
        yield judged(claim, "Type 3", f"`fedper` over `fedavg`, {score}", found)


HEADER = ["Claim", "Verdict", "Measure", "Points", "Seeds"]
TABLES = {
    f"claims-{own.__name__}": lambda own=own: markdown(HEADER, own(), names=3)
    for own in (crepa, intervention, benchmark)
}
