"""The end of a run at its server: the model for each site, and the record of what was sent."""

from collections.abc import Mapping
from pathlib import Path

from fedtail.deployment import records
from fedtail.deployment.pages.data_protection import Sent, record_document, write_page
from fedtail.deployment.plan import Plan
from fedtail.deployment.wire import Close
from fedtail.store import model_file
from fedtail.store.model_file import ModelMetadata
from fedtail.store.summary import Summary
from fedtail.sums.statistic import Tensors


def deliveries(folder: Path, sites: list[str], folds: tuple[str, ...]) -> dict[str, Close]:
    """Return for each site the request that gives it the saved model. `folds` are runs' names."""
    metadata, tensors = model_file.load(folder)
    shared, personal = model_file.split_personal(tensors)
    if not personal:
        return dict.fromkeys(sites, Close(metadata.model_dump_json(), shared, {}, folds))
    return {site: _own_part(site, metadata, shared, personal, folds) for site in sites}


def _own_part(
    site: str, metadata: ModelMetadata, shared: Tensors, personal: Tensors, folds: tuple[str, ...]
) -> Close:
    """Return a model with personal parts, less the other sites' tensors and class mixes."""
    if site in metadata.clients:
        at = metadata.clients.index(site)
        mixes = {"class_mix": metadata.class_mix, "client_mixes": metadata.client_mixes}
        changes = {name: rows[at : at + 1] for name, rows in mixes.items()}
        for_site = metadata.model_copy(update={"clients": (site,), **changes})
        stacks = {name: stack[at : at + 1] for name, stack in personal.items()}
        return Close(for_site.model_dump_json(), shared, stacks, folds)
    if metadata.global_mix is None:
        # A site that was held out has no model of its own, and the run has no other.
        return Close()
    return Close(without_personal_models(metadata).model_dump_json(), shared, {}, folds)


def without_personal_models(metadata: ModelMetadata) -> ModelMetadata:
    """Return the metadata of the global model alone, given that of a file which has both kinds."""
    global_only = {"class_mix": (metadata.global_mix,), "global_mix": None, "client_mixes": ()}
    return metadata.model_copy(update=global_only)


def write_record(folder: Path, plan: Plan, summary: Summary, runs: Mapping[str, Path]) -> None:
    """Write a finished run's data-protection page. `runs` has its name and its folds' names."""
    metadata, _ = model_file.load(folder)
    traffic = records.traffic(runs.values(), runs)
    sent = Sent("the sites", records.today(), list(summary["sent"]), *traffic)
    write_page(folder, record_document(plan, sent, metadata.input_columns))
