"""`Clients` for real sites."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedtail.config.deployment_options import ServerOptions
from fedtail.deployment.checks import NOT_FINITE, Templates, counted, like
from fedtail.deployment.identity import append
from fedtail.deployment.roster import RejectedError, Roster
from fedtail.deployment.terms import JobTerms
from fedtail.errors import DivergedError, RunStoppedError
from fedtail.federation.client import KEPT
from fedtail.federation.job import Job
from fedtail.federation.messages import Broadcast, ByPart, Outcomes, Packed, Report, finite
from fedtail.methods.views import Tensors
from fedtail.spreadsheet import to_csv

EXCHANGES = "exchanges.csv"
_HEADER = ("round", "request", "asked", "answered", "seconds", "bytes_down", "bytes_up")
#: How often a request goes out before too few answers stop the run.
_TRIES = 3
#: A part that resamples may train on up to this many times a site's samples.
_MOST_RESAMPLED = 1000

Check = Callable[[str, dict[str, Any]], Any]


class Exchanges:
    """Requests with retries and a minimum of answers. Each is a row of `exchanges.csv`."""

    def __init__(
        self,
        roster: Roster,
        options: ServerOptions,
        run: str,
        folder: Path,
        notice: Callable[[str], None],
    ) -> None:
        self._roster, self._options, self._run = roster, options, run
        self._path, self._notice = folder / EXCHANGES, notice
        self._met = False

    def once(
        self,
        request: str,
        number: int,
        bodies: Mapping[str, dict[str, Any]],
        check: Check,
        needed: int,
    ) -> tuple[dict[str, Any], dict[str, str]]:
        began, common = time.perf_counter(), {"run": self._run, "round": number, "request": request}
        found = self._roster.ask(
            {name: common | own for name, own in bodies.items()}, check, needed
        )
        seconds = round(time.perf_counter() - began, 2)
        row = [
            number,
            request,
            len(bodies),
            len(found.good),
            seconds,
            found.bytes_down,
            found.bytes_up,
        ]
        append(self._path, to_csv([row]), to_csv([_HEADER]))
        return found.good, found.failed

    def enough(
        self,
        request: str,
        number: int,
        bodies: Mapping[str, dict[str, Any]],
        check: Check,
        everyone: bool,
    ) -> dict[str, Any]:
        """The good answers, in the order of `bodies`. Each site without one is named."""
        least = len(bodies) if everyone else self._options.min_sites or len(bodies) // 2 + 1
        least, good = min(least, len(bodies)), dict[str, Any]()
        for _ in range(_TRIES):
            missing = {name: own for name, own in bodies.items() if name not in good}
            # After a restart no site is known yet, and all deserve the wait.
            wanted = least - len(good) if self._met else len(missing)
            more, failed = self.once(request, number, missing, check, wanted)
            good, self._met = good | more, True
            for name, reason in sorted(failed.items()):
                self._notice(f"Round {number}, {request}: left out {name}, because {reason}.")
            if len(good) >= least:
                return {name: good[name] for name in bodies if name in good}
            if set(failed.values()) == {NOT_FINITE} and not good:
                raise DivergedError(
                    f"In round {number}, every site sent NaN or infinity. Try a lower --lr."
                )
        raise RunStoppedError(
            f"In round {number}, {len(good)} of {len(bodies)} sites answered, and {least} must. "
            "Start the run again when they are back: it resumes from the last round."
        )


class RemoteClients:
    #: Each site saves what it remembers, so the server's checkpoint holds none of it.
    in_step = True

    def __init__(
        self, job: Job, plan: JobTerms, held: Mapping[str, Mapping[str, int]], exchanges: Exchanges
    ) -> None:
        self.memory: ByPart = {}
        self._job, self._plan, self._held, self._exchanges = (
            job,
            plan.model_dump_json(),
            held,
            exchanges,
        )
        self._templates = Templates(job, plan.preprocessing)
        self._informed: set[str] = set()
        self._uploaded: dict[str, Packed] = {}
        self._last = Broadcast(0, Packed(torch.empty(0), torch.empty(0)))

    def train(self, broadcast: Broadcast, names: Sequence[str]) -> Iterator[Report]:
        job, self._last = self._job, broadcast
        at_once = not any(part.drops(broadcast.round) for part in job.method.parts.values())
        template = self._templates.report(broadcast)

        def check(name: str, reply: dict[str, Any]) -> tuple[Report, Packed | None]:
            size = job.task.sizes[name]
            usual = size * job.training.epochs
            bounds = (
                (0, _MOST_RESAMPLED * usual) if job.method.using("resample") else (usual, usual)
            )
            keys = ("head_gradient", "reports", "tallies")
            sent = [
                like(reply[key], getattr(template, key), key.replace("_", " "), size)
                for key in keys
            ]
            report = Report(name, counted(reply["samples"], *bounds, "samples trained"), *sent)
            return report, self._model(name, reply) if at_once else None

        found = self._ask("train", names, _body(broadcast) | {"upload": at_once}, check)
        self._uploaded = {name: model for name, (_, model) in found.items() if model is not None}
        return iter([report for report, _ in found.values()])

    def collect(self, names: Sequence[str]) -> Iterator[tuple[str, Packed]]:
        if self._uploaded:
            return ((name, self._uploaded.pop(name)) for name in names)
        return iter(self._ask("upload", names, {}, self._model).items())

    def query(self, broadcast: Broadcast, names: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
        template, self._last = self._templates.answer(broadcast), broadcast

        def check(name: str, reply: dict[str, Any]) -> Any:
            return like(reply["answer"], template, "answer", self._job.task.sizes[name])

        return iter(self._ask("query", names, _body(broadcast), check).items())

    def score(self, broadcast: Broadcast) -> dict[str, Outcomes]:
        classes, self._last = len(self._job.task.classes), broadcast
        square = torch.zeros(classes, classes, dtype=torch.int64)

        def check(name: str, reply: dict[str, Any]) -> Any:
            if not finite(reply["confusion"].values()):
                raise RejectedError(NOT_FINITE)
            like(reply["confusion"], dict.fromkeys(self._held[name], square), "confusion", 0)
            for split, size in self._held[name].items():
                counted(int(reply["confusion"][split].min()), 0, size, "samples in one cell")
                counted(int(reply["confusion"][split].sum()), size, size, f"{split} samples")
            return reply["confusion"]

        found = self._ask(
            "score", [name for name, own in self._held.items() if own], _body(broadcast), check
        )
        outcomes = {}
        for split in ("validation", "test"):
            if sites := {
                name: found[name][split].numpy() for name in sorted(found) if split in found[name]
            }:
                outcomes[split] = Outcomes(np.sum(list(sites.values()), axis=0), sites)
        if "test" not in outcomes:
            raise RunStoppedError("No site that holds test samples answered. Start the run again.")
        return outcomes

    def personal(self) -> Tensors:
        """The model tensors that sites keep, stacked in the job's order of clients."""
        if not (template := self._templates.memory.get(KEPT)):
            return {}

        def check(_: str, reply: dict[str, Any]) -> Any:
            return like(reply["personal"], template, "personal tensor", 0)

        found = self._ask("personal", self._job.order, {}, check, everyone=True)
        return {key: torch.stack([own[key] for own in found.values()]) for key in template}

    def _model(self, _: str, reply: dict[str, Any]) -> Packed:
        return Packed(*like(reply["model"], list(self._last.model), "model", 0))

    def _ask(
        self,
        request: str,
        names: Sequence[str],
        body: dict[str, Any],
        check: Check,
        everyone: bool = False,
    ) -> dict[str, Any]:
        bodies = {
            name: body if name in self._informed else body | {"plan": self._plan} for name in names
        }
        found = self._exchanges.enough(request, self._last.round, bodies, check, everyone)
        self._informed |= found.keys()
        return found


def _body(broadcast: Broadcast) -> dict[str, Any]:
    return {
        "model": list(broadcast.model),
        "tail": broadcast.tail,
        "announced": broadcast.announced,
    }
