"""Permanent exclusion: leaving out the clients that an earlier run dropped most."""

from collections import Counter
from pathlib import Path

from fedtail.config.options import option_in
from fedtail.data.split.assignment import Split
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice
from fedtail.runs.spec import RunSpec
from fedtail.spreadsheet import read_csv
from fedtail.store.run_folder import CLIENTS, FINISHED
from fedtail.store.summary import read_summary


def with_exclusions(spec: RunSpec, split: Split, monitor: Monitor) -> RunSpec:
    """Replace `exclude.dropped_in` with the names that it stands for.

    By default these are the most dropped over the last two thirds of that run (the paper's rounds
    100 to 300), and as many as it dropped at a time. Ties go by name.
    """
    options = spec.config.exclude
    if options.dropped_in is None:
        return spec
    folder = Path(options.dropped_in)
    earlier = read_summary(folder)
    if earlier["status"] != FINISHED:
        raise FedtailError(
            f"The run in {folder} is {earlier['status']}, so its drops are not known."
        )
    if (earlier["seed"], earlier["data"]["split"]) != (spec.config.seed, split.fingerprint):
        raise FedtailError(
            f"The run in {folder} (seed {earlier['seed']}) has other clients than this one (seed "
            f"{spec.config.seed}). Exclusion needs the same data, partition and seed."
        )
    rounds = option_in(earlier["config"], "training.rounds")
    first = options.first_round or max(1, rounds // 3)
    last = options.last_round or rounds
    drops = [
        row
        for row in read_csv(folder / CLIENTS)
        if row["dropped"] == "1" and first <= int(row["round"]) <= last
    ]
    if not drops:
        text = f"{folder} dropped no client in rounds {first} to {last}, so none is excluded."
        monitor(Notice(text))
    by_client = Counter(row["client"] for row in drops)
    by_round = Counter(row["round"] for row in drops)
    count = options.count or max(by_round.values(), default=0)
    chosen = sorted(by_client, key=lambda name: (-by_client[name], name))[:count]
    cleared = dict.fromkeys(("dropped_in", "count", "first_round", "last_round"))
    return spec.changed("exclude", clients=tuple(sorted({*options.clients, *chosen})), **cleared)
