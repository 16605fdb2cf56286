"""A site's side of a deployment. Each request may come to a new process, so state is on disk."""

import re
import traceback
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedtail import files
from fedtail.config.deployment_options import SiteOptions
from fedtail.data.dataset import TEST, TRAIN, VALIDATION, Form
from fedtail.data.feed import storable
from fedtail.data.join import united
from fedtail.data.split.assignment import Split
from fedtail.data.split.split_file import split_text
from fedtail.deployment import site_data
from fedtail.deployment.identity import log, log_sent
from fedtail.deployment.terms import JobTerms, Terms, needed
from fedtail.errors import FedtailError, listing
from fedtail.federation.client import KEPT, Samples, initial_memory
from fedtail.federation.job import float_type
from fedtail.federation.messages import Broadcast, ByPart, Packed, confusion, finite, flattened
from fedtail.federation.trainer import row
from fedtail.hardware import choose_device, repeatable
from fedtail.models.network import Network, find_network
from fedtail.runs.server_setup import make_job
from fedtail.simulation.choice import stacked_memory
from fedtail.simulation.service import Simulator
from fedtail.store import checkpoint, codec, run_folder
from fedtail.store.predictions import held_out_text

_PLAN, _STATE, _DATA = "plan.json", "state.safetensors", "data.fingerprint"
_REQUESTS = ("outline", "summarise", "stop", "train", "upload", "query", "score", "personal")


class RefusalError(FedtailError):
    """A reason that the server may be told. Other errors can quote data, and stay at the site."""


def handle(site: SiteOptions, content: bytes) -> bytes:
    """The reply to one request. What it holds is logged before it leaves."""
    request: dict[str, Any] = {}
    try:
        request = codec.loads(content, "The server's request")
        if request["request"] not in _REQUESTS or not re.fullmatch(
            "[0-9a-f]{8,64}", request["run"]
        ):
            raise RefusalError("it does not know this request")
        with repeatable():
            reply = getattr(_Agent(site, request), request["request"])()
    except Exception as error:
        known = isinstance(error, FedtailError)
        log(Path(site.out), f"Error: {error if known else traceback.format_exc()}")
        reply = {
            "error": str(error)
            if isinstance(error, RefusalError)
            else "it failed, and its own log says why"
        }
    about = [request.get(key) for key in ("run", "round", "request")]
    log_sent(site, [[*about, item, text] for item, text in _items(reply, "")])
    return codec.dumps(
        reply | {"site": site.name, "run": about[0], "round": about[1], "request": about[2]}
    )


class _Agent:
    def __init__(self, site: SiteOptions, request: dict[str, Any]) -> None:
        self._site, self._request, self._folder = site, request, Path(site.out, request["run"])
        if request["request"] != "stop":
            self._terms = self._accepted()

    def outline(self) -> dict[str, Any]:
        return site_data.outline(self._site, self._terms.config)

    def summarise(self) -> dict[str, Any]:
        form = Form.of(self._request["form"])
        split = site_data.own_split(
            self._site, self._terms.config, self._network, form, self._request["run"]
        )
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write(self._folder / _DATA, split.dataset.fingerprint)
        files.write(self._folder / run_folder.SPLIT, split_text(split))
        return site_data.digest_of(split, self._site)

    def stop(self) -> dict[str, Any]:
        log(Path(self._site.out), f"Error: the server will not start. {self._request['reason']}")
        return {}

    def train(self) -> dict[str, Any]:
        number, saved = self._request["round"], self._saved()
        if number < saved["round"] and number > 1:
            raise RefusalError(f"it has already trained round {saved['round']}")
        # A restarted server asks for its last round again.
        before = (
            self._fresh()
            if number == 1
            else saved["before" if number == saved["round"] else "after"]
        )
        (report,), parked, after = self._at_model().train([self._site.name], before, False, None)
        model = [vector[0] for vector in parked.fetch()]
        state = {
            "round": number,
            "before": before,
            "after": after if finite(flattened(after)) else before,
        }
        checkpoint.save(self._folder / _STATE, state | {"model": model})
        reply = {k: value for k, value in vars(report).items() if k != "client"}
        return reply | ({"model": model} if self._request["upload"] else {})

    def upload(self) -> dict[str, Any]:
        if (saved := self._saved())["round"] != self._request["round"]:
            raise RefusalError("it has no model from this round")
        return {"model": saved["model"]}

    def query(self) -> dict[str, Any]:
        return {"answer": self._at_model().answer([self._site.name], self._saved()["after"])[0]}

    def score(self) -> dict[str, Any]:
        simulator, plan, counts = self._at_model(), self._plan, {}
        simulator.site.load(row(self._saved()["after"], 0).get(KEPT, {}))
        for name, side in (("validation", VALIDATION), ("test", TEST)):
            if not len(rows := np.flatnonzero(self._split.sides == side)):
                continue
            probabilities, (chosen,) = simulator.predict(rows, {}, rows)
            if not finite([probabilities]):
                return {"confusion": {name: torch.tensor(torch.nan)}}
            labels = simulator.samples.labels[rows]
            counts[name] = torch.from_numpy(confusion(labels, chosen.numpy(), len(plan.classes)))
            if side == TEST and self._request["round"] == plan.config.training.rounds:
                owners = [self._site.name] * len(rows)
                text = held_out_text(rows, owners, labels, plan.classes, probabilities.numpy())
                files.write(self._folder / run_folder.PREDICTIONS, text)
        return {"confusion": counts}

    def personal(self) -> dict[str, Any]:
        return {"personal": row(self._saved()["after"], 0).get(KEPT, {})}

    @cached_property
    def _plan(self) -> JobTerms:
        path = self._folder / _PLAN
        if not (self._folder / _DATA).exists():
            raise RefusalError("it has no saved state for this run")
        if "plan" in self._request and not path.exists():
            files.write(path, self._request["plan"])
        return JobTerms.model_validate_json(path.read_bytes())

    def _accepted(self) -> Terms:
        """Checked at every request, so that a site can withdraw its consent during a run."""
        setting_up = self._request["request"] in ("outline", "summarise")
        terms = Terms.model_validate_json(self._request["terms"]) if setting_up else self._plan
        if strange := [name for name in terms.outside_code() if name not in self._site.code]:
            raise RefusalError(f"its `code` list does not have {listing(strange)}")
        if more := [
            own for own in needed(terms.method(), terms.config) if own not in self._site.allow
        ]:
            raise RefusalError(
                f"{terms.config.method} discloses more than its `allow` list has: {listing(more)}"
            )
        return terms

    @cached_property
    def _network(self) -> Network:
        return find_network(self._terms.config.model, {})

    @cached_property
    def _split(self) -> Split:
        plan = self._plan
        split = site_data.own_split(self._site, plan.config, self._network, plan.form, plan.run)
        if split.dataset.fingerprint != (self._folder / _DATA).read_text():
            raise RefusalError("its data has changed since the run began")
        return split

    @cached_property
    def _simulator(self) -> Simulator:
        plan, dataset, name = self._plan, self._split.dataset, self._site.name
        config, scaling = plan.config, plan.preprocessing
        job = make_job(
            config,
            self._terms.method(),
            self._network,
            scaling,
            plan.classes,
            plan.sizes,
            plan.counts,
        )
        labels = united([plan.classes, dataset.classes], bool(config.data.exact_names))[1][1][
            dataset.labels
        ]
        inputs = storable(scaling, dataset.inputs, dataset.columns, float_type(config.training))
        shards = {name: np.flatnonzero(self._split.sides == TRAIN)}
        device = choose_device(self._site.device, config.training.precision)
        return Simulator(job, Samples(scaling, inputs, labels, shards), device)

    def _at_model(self) -> Simulator:
        own = self._request
        broadcast = Broadcast(own["round"], Packed(*own["model"]), own["tail"], own["announced"])
        self._simulator.site.receive(broadcast)
        return self._simulator

    def _fresh(self) -> ByPart:
        return stacked_memory(initial_memory(self._simulator.job), 1)

    def _saved(self) -> dict[str, Any]:
        if (self._folder / _STATE).exists():
            return checkpoint.load(self._folder / _STATE)
        return {"round": 0, "after": self._fresh()}


def _items(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Each tensor's shape and each plain value in a reply."""
    if isinstance(value, torch.Tensor):
        yield (
            name,
            f"{value.numel():,} numbers of shape {tuple(value.shape)}, {value.nbytes:,} bytes",
        )
    elif isinstance(value, dict) and name.count("/") < 2 and not name.startswith("columns/"):
        for key, item in value.items():
            yield from _items(item, f"{name}/{key}".lstrip("/"))
    elif isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        yield from _items(
            torch.empty(sum(map(len, value)), dtype=value[0].dtype, device="meta"), name
        )
    elif value is not None:
        yield name, str(value)
