"""One run, from its recipe to a finished folder."""

import platform
import time
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.config.schema import FORMAT
from fedtail.data.description import describe
from fedtail.data.split import Split
from fedtail.data.split_file import split_text
from fedtail.errors import DivergedError
from fedtail.experiments import folder as layout
from fedtail.experiments.exclusion import with_exclusions
from fedtail.experiments.monitor import Monitor, Notice
from fedtail.experiments.outputs import finish
from fedtail.experiments.prepare import prepare, split_for
from fedtail.experiments.recipe import Recipe
from fedtail.experiments.training import Training
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.runtimes.hardware import repeatable

_DONE = (layout.FINISHED, layout.DIVERGED)


def execute(recipe: Recipe, folder: Path, monitor: Monitor, workers: int | None) -> dict[str, Any]:
    """Start, resume or skip a run, and give its summary. A run that diverges also has one."""
    began = time.perf_counter()
    split = split_for(recipe)
    recipe = with_exclusions(recipe, split, monitor)
    summary = _header(recipe, split)
    if (earlier := layout.earlier_run(folder, summary)) and earlier["status"] in _DONE:
        return earlier
    with repeatable():
        prepared = prepare(recipe, split, monitor)
        for text in split.notices():
            monitor(Notice(text))
        with layout.locked(folder) as scratch:
            # Another process may have used the folder between the first look and the lock.
            if (earlier := layout.earlier_run(folder, summary)) and earlier["status"] in _DONE:
                return earlier
            summary |= {
                "runtime": prepared.choice.runtime,
                "device": str(prepared.simulator.device),
            }
            files.write_json(folder / layout.SUMMARY, summary)
            try:
                files.write(folder / layout.CONFIG, recipe.config.to_toml())
                files.write(folder / layout.SPLIT, split_text(split))
                scratch.mkdir(exist_ok=True)
                with closing(prepared.clients(workers, scratch, monitor)) as clients:
                    clients.start()
                    training = Training(prepared, clients, folder, monitor, began)
                    summary["resumed_from"] = training.resumed_from
                    summary |= finish(prepared, clients, training, folder)
            except DivergedError as error:
                summary |= {"status": layout.DIVERGED, "error": str(error)}
            except BaseException as error:
                stopped = isinstance(error, KeyboardInterrupt | OSError)
                status = layout.INTERRUPTED if stopped else layout.FAILED
                summary |= {"status": status, "error": str(error) or None}
                with suppress(OSError):
                    files.write_json(folder / layout.SUMMARY, summary)
                raise
            files.write_json(folder / layout.SUMMARY, summary)
    return summary


def _header(recipe: Recipe, split: Split) -> dict[str, Any]:
    """The summary of a run that has not finished."""
    config, packages = recipe.config, ("fedtail", "torch", "numpy")
    return {
        "format": FORMAT,
        "status": layout.RUNNING,
        "error": None,
        "method": recipe.typed,
        "parts": list(recipe.method.parts),
        "personal": bool(recipe.method.keeping(HEAD_WEIGHT)),
        "seed": config.seed,
        "classes": list(recipe.dataset.classes),
        **dict.fromkeys(("resumed_from", "bytes", "samples_trained", "seconds", "class_mix")),
        **dict.fromkeys(("final", "settled", "best", "validation", "confusion")),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
        "data": {
            "fingerprint": recipe.dataset.fingerprint,
            "split": split.fingerprint,
            "description": describe(recipe.source),
            "notices": split.notices(),
        },
        "code": recipe.fingerprints,
        "disclosures": recipe.method.disclosures,
        "config": config.flat(),
        "partition": split.describe(),
    }
