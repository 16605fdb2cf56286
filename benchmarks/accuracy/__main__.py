"""The studies of accuracy.md and papers.md. Runs that a results file already has are skipped.

    python benchmarks/accuracy [STUDY ...]

To repeat a study, give --results an empty folder.
"""

import argparse
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from records import record, recorded
from studies import STUDIES, Run, chosen, options

import fedtail
from fedtail.errors import DivergedError
from fedtail.files import digest, slug
from fedtail.methods.method import compose
from fedtail.store.summary import read_summary

_PLACES = {
    "cifar10": ("cifar10", "a local copy, in place of a download"),
    "cifar100": ("cifar100", "the same"),
    "fashion": ("fashion-mnist", "the same"),
    "tables": (".", "holds covertype.csv and heart-disease.csv"),
    "ptbxl": ("ptb-xl", "the PTB-XL folder"),
    "heartbeats": ("heartbeats.npz", "MIT-BIH beats, with other patients for testing"),
}


def folder_of(run: Run, given: argparse.Namespace) -> Path:
    """Return where a run is kept."""
    return Path(given.work, run.file, f"{slug(run.method)}-{digest(run.key)[:8]}")


def carry_out(run: Run, given: argparse.Namespace) -> Path:
    """Start or resume a run, and give its folder."""
    folder = folder_of(run, given)
    keywords = options(run, vars(given))
    if run.excluding:
        keywords["set"] = {"exclude.dropped_in": str(carry_out(run.source, given))}
    with suppress(DivergedError):
        fedtail.run(**keywords, workers=given.workers, out=folder)
    return folder


def with_chosen_setting(run: Run, results: Path) -> Run:
    """Return a run of the tuned study with the setting that its method's search chose."""
    search = results / f"{run.file.removesuffix('-tuned')}-search.csv"
    setting = chosen(run.method, recorded(search).values())
    if setting is None:
        raise SystemExit(f"The search for {run.method} is not finished. Run it without --seed.")
    return replace(run, setting=setting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STUDY", help=f"of {', '.join(STUDIES)}")
    for name, (default, about) in _PLACES.items():
        parser.add_argument(f"--{name}", default=default, help=about)
    parser.add_argument("--seed", type=int, action="append", help="only these; to share out work")
    parser.add_argument("--method", action="append", help="only these")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--work", type=Path, default=Path("runs/studies"), help="for run folders")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent.parent / "results")
    given = parser.parse_args()
    if unknown := set(given.names) - set(STUDIES):
        parser.error(f"no study {min(unknown)}; choose from {', '.join(STUDIES)}")
    given.results.mkdir(parents=True, exist_ok=True)
    for run in (run for name in given.names or STUDIES for run in STUDIES[name]):
        if given.seed and run.seed not in given.seed:
            continue
        if given.method and run.method not in given.method:
            continue
        awaits_search = run.file.endswith("-tuned") and not run.setting
        if awaits_search and compose(run.method).trains_in_rounds:
            run = with_chosen_setting(run, given.results)
        path = given.results / f"{run.file}.csv"
        if run.key not in recorded(path):
            print(run.file, *run.key, flush=True)
            # This process's CPU time is the run's if it has no workers and does not resume.
            is_timed = run.file == "cifar10-tuned" and given.workers == 1
            is_timed &= not folder_of(run, given).exists()
            began = time.process_time()
            folder = carry_out(run, given)
            cost = {"cpu_seconds": round(time.process_time() - began)} if is_timed else {}
            record(path, run.key, folder, read_summary(folder), **cost)


if __name__ == "__main__":
    main()
