"""The formats of what fedtail stores, and how earlier releases' files are read in today's form.

Release 1 is version 0.1, and release 2 is version 0.2. Their files on disk are never rewritten.

- A model gives the same decisions, and the same probabilities at the same class mix.
- A finished run or comparison gives its report. With `--out`, its command accepts it. Without, the
  command starts a new folder.
- An unfinished run with rounds resumes with its split and its scaling: by `--out`, by its own
  `config.toml`, or by a command under `runs/` that has the same options.
- A config file runs under today's rules and defaults, with a notice.
- A site's file allows no more than it did, and a ledger keeps every charge.
"""

# Every stored record passes through this module where it is opened, as a plain dict. No other
# module knows that there were earlier releases: where an old record needs other handling, it gets
# a plain fact here, such as `marks_are_literal`.

import math
import re
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from fedtail.errors import FedtailError

Record = dict[str, Any]

#: The format of everything but models, configs and site files.
#: Later releases have only added fields.
FORMAT = 1
#: Releases 1 and 2 wrote models of format 1, which has no checksum.
MODEL_FORMAT = 2
#: Release 1 wrote config files of format 1.
CONFIG_FORMAT = 2
#: Releases 1 and 2 wrote site files of format 1, and one that states no format is taken as such.
SITE_FORMAT = 2

#: What a site sent in every run without its file listing it, in format 1.
_IMPLIED_ITEMS = (
    *("consents", "column outline", "class names", "sample count", "held-out counts"),
    *("column sums", "category names", "trained model", "outcome counts", "confusion counts"),
    *("name and version", "session key"),
)

_ALWAYS_SENT = "its number of samples, sums for scaling, scores, and any model that it trained"

#: Options that release 2 had only to repeat release 1's behaviour, as a dotted key ends.
_RETIRED_OPTIONS = (".data.rules", ".model.rules", ".calibrate.correction")
#: The last of those, where it is set inside a method's text, as in `calibrate(correction=false)`.
_RETIRED_IN_METHOD = re.compile(r"((?<![\w:])calibrate\s*\([^)]*?)\bcorrection\s*=\s*\w+\s*,?\s*")
_OLD_CONFIG = (
    "This config file is from an earlier release. It runs under today's rules and defaults, so its "
    "results can differ from those that it gave."
)
#: The number of trees in the forest that release 2's `direct` grew for a table.
_FOREST_TREES = 100
#: Release 1's parts that could drop clients. Reports ask for no other slot.
_INTERVENTIONS = ("ci", "influence", "random-drop")


def readable(record: Record, name: object, newest: int = FORMAT) -> Record:
    """Return a record as it is, or refuse one that a later release stored.

    This is all that messages, comparisons, deployment records, schemas and ledgers
    need: a field that they lack has a default with the meaning that they had. So a ledger keeps
    every charge.
    """
    found = record.get("format", newest)
    if found not in range(1, newest + 1):
        raise FedtailError(
            f"{name} has format {found!r}, and this fedtail reads format {newest}. "
            "Upgrade fedtail to open it."
        )
    return record


# Options


def config(tree: Record, name: object) -> tuple[Record, str | None]:
    """Return a config file's options without `format`, and a notice if the file is an old one."""
    stated = dict(readable(tree, name, CONFIG_FORMAT))
    stored_format = stated.pop("format", CONFIG_FORMAT)
    options = _without_retired_options(stated)
    is_old = stored_format < CONFIG_FORMAT or options != stated
    return options, _OLD_CONFIG if is_old else None


def site_terms(terms: Record, name: object) -> Record:
    """Return the terms of a run, as a site stored them when the run began."""
    return readable(terms, name) | {"config": _without_retired_options(terms["config"])}


def site_file(tree: Record, name: object) -> Record:
    """Return a site's options without `format`. An old file keeps to what it allowed.

    It had no plan. So its `allow` list stands in for one, with the items that it implied, and it
    insists on masks only if it said so.
    """
    options = dict(readable(tree, name, SITE_FORMAT))
    allow = options.get("allow", [])
    if options.pop("format", 1) == SITE_FORMAT:
        return options
    options.setdefault("secure", False)
    if not isinstance(allow, list | str):
        return options
    listed = [allow] if isinstance(allow, str) else allow
    implied = list(_IMPLIED_ITEMS)
    if "class counts" in listed:
        # Exact class counts say more than the number of patients in a small class does.
        implied.append("patients of small classes")
    return options | {"allow": list(dict.fromkeys([*listed, *implied]))}


def app_settings(run_config: Mapping[str, Any]) -> Record:
    """Return a Flower app's run config, with the settings that release 1 lacked."""
    return {"size-ratio": 1000.0, "wait-for-all": False, **run_config}


def _without_retired_options(value: Any, key: str = "") -> Any:
    """Return the value of the option or table that has this dotted key, less retired options."""
    if isinstance(value, list):
        return [_without_retired_options(item, key) for item in value]
    if isinstance(value, str) and key.endswith((".method", ".methods")):
        return _RETIRED_IN_METHOD.sub(r"\1", value)
    if not isinstance(value, dict):
        return value
    return {
        name: _without_retired_options(item, f"{key}.{name}")
        for name, item in value.items()
        if not f"{key}.{name}".endswith(_RETIRED_OPTIONS)
    }


# Summaries


def summary(stored: Record) -> Record:
    """Return a run's summary with every field that a run records today.

    Its `config` stays as it is, since it says how the run was made. Raises KeyError or TypeError
    for a damaged summary.
    """
    has_release_1_rules = "slots" not in stored or stored["config"].get("data.rules") == 1
    lacking = {
        "slots": {part: "intervention" for part in stored["parts"] if part in _INTERVENTIONS},
        "personal_models": stored["personal"],
        "trains_in_rounds": True,
        "warnings": [],
        "partial_totals": [],
        # Both releases stated probabilities at the class mix that the method aimed at.
        "states_risks": "decision_mix" in stored,
        "decision_mix": None,
        # Neither release recorded what was sent, but only what each part could send.
        "sent": {"every method": _ALWAYS_SENT}
        | {part: "; ".join(texts) for part, texts in stored["disclosures"].items()},
        "exchanges": None,
    }
    lacking_of_data = {
        "group_column": None,
        "protects_patients": "group_column" in stored["data"],
        "scaled_with_outliers": has_release_1_rules,
    }
    migrated = lacking | stored | {"data": lacking_of_data | stored["data"]}
    if stored["final"] is not None:
        lacking_scores = dict.fromkeys(("auroc", "auprc", "brier", "corrected"))
        migrated["final"] = lacking_scores | stored["final"]
    return migrated


# Checkpoints


def checkpoint(state: Any) -> Any:
    """Return a checkpoint's state, with each of `direct`'s models of a table in today's modules.

    A run that goes on loads them into the network that `direct` builds today.
    """
    if type(state) is not dict:
        return state
    state = {key: checkpoint(value) for key, value in state.items()}
    for start in ("", "companion."):
        if f"{start}head.forest_weight" in state and f"{start}backbone.levels" in state:
            names = [key for key in state if key.startswith((f"{start}backbone.", f"{start}head."))]
            stored = {name.removeprefix(start): state.pop(name) for name in names}
            state |= {start + name: tensor for name, tensor in _table_model(stored).items()}
    return state


def _table_model(stored: Record) -> Record:
    """Return the tensors of a `RowMap` and a `BoostedHead` that give a stored model's logits."""
    import torch

    weight, child = stored["head.weight"], stored["head.child"]
    columns, units = stored["backbone.directions"].shape
    linear = stored["backbone.linear"].shape[1]
    # Only a table with blocks of features had its whole row among the features.
    sizes = [columns, units, linear, weight.shape[1] - 2 * columns - units - linear, columns]
    on_encoded, on_units, on_linear, on_inputs, on_bins = weight.split(sizes, dim=1)
    if not on_inputs.shape[1]:
        on_inputs = torch.zeros_like(on_bins)
    not_narrowed = {
        "backbone.kept": torch.arange(columns),
        "backbone.wide": torch.arange(0),
        "backbone.projection": weight.new_empty(0, 0),
        "backbone.shift": weight.new_empty(0),
    }

    trees = _FOREST_TREES if len(child) else 0
    votes = stored["head.votes"][child == torch.arange(len(child))]
    steps, vote_weight = torch.zeros_like(votes), stored["head.forest_weight"]
    # With several labels the forest added its mean vote, times a weight for each label.
    if len(vote_weight) == len(weight):
        steps, votes, vote_weight = votes * vote_weight / _FOREST_TREES, votes[:0], vote_weight[:1]
    head = {
        "head.weight": torch.cat([on_inputs, on_bins, on_encoded, on_linear, on_units], dim=1),
        "head.roots": torch.arange(trees, dtype=torch.int32),
        "head.column": stored["head.column"] + on_inputs.shape[1],
        "head.cut": stored["head.cut"].to(torch.uint8),
        "head.steps": steps,
        "head.votes": votes,
        "head.vote_weight": vote_weight,
    }
    unchanged = {name: tensor for name, tensor in stored.items() if name != "head.forest_weight"}
    return not_narrowed | unchanged | head


# Models


def has_checksum(metadata: Record, name: object) -> bool:
    """Return whether a model file was written with a checksum. A later format is refused."""
    return readable(metadata, name, MODEL_FORMAT)["format"] > 1 or "checksum" in metadata


def model_metadata(stored: Record, shapes: Mapping[str, Sequence[int]]) -> Record:
    """Return a model's metadata with every field that is saved today.

    `shapes` has the shape of each of the file's tensors.
    """
    if "architecture" in stored:
        return stored
    migrated = stored | _modules(stored, shapes)
    migrated["method"] = stored.get("model_from") or "+".join(stored["parts"])

    migrated["model"] = dict(stored["model"])
    # Under release 1's rules, a head that a sigmoid followed stayed in a user's network.
    migrated["keeps_squashed_head"] = migrated["model"].pop("rules", 1) == 1

    reading = migrated["reading"] = dict(stored.get("reading", {}))
    if reading.pop("rules", 1) == 1:
        reading |= {"header": True, "marks_are_literal": True, "durations_are_text": True}

    held_out = stored.get("held_out")
    if held_out is not None and "curves" not in held_out:
        curves = [_threshold_curve(held_out, label) for label in range(len(stored["classes"]))]
        migrated["held_out"] = held_out | {"curves": curves, "are_risks": False}
    return migrated


def _modules(stored: Record, shapes: Mapping[str, Sequence[int]]) -> Record:
    """Return the fields that describe a model's modules, for a file that only names their parts.

    The name of a user's own part stays, since only that part can build its module.
    """
    architecture: Record = {}
    fields: Record = {"architecture": architecture}
    classes = len(stored["classes"])
    if stored.get("model_from") == "direct":
        architecture.update(_direct_modules(stored["input_form"], classes))
        fields["model_from"] = None
    if stored.get("companion_from") == "with-direct":
        fixed = _direct_modules(stored["input_form"], classes)
        share = stored["parts"]["with-direct"]["share"]
        architecture["companion"] = _module("SecondOpinion", **fixed, share=share)
        fields["companion_from"] = None

    part = stored.get("head_from")
    if stored.get("model_from") is None and part in (None, "gcl", "ldam", "fedetf"):
        features = (shapes.get("head.weight") or shapes["personal.head.weight"])[-1]
        if part is None:
            head = _module("Linear", in_features=features, out_features=classes)
        else:
            name = "FrameHead" if part == "fedetf" else "CosineHead"
            scale = stored["parts"][part]["scale"]
            head = _module(name, features=features, classes=classes, scale=scale)
        architecture["head"] = head
        fields["head_from"] = None
    return fields


def _direct_modules(form: Record, classes: int) -> Record:
    """Return the feature map and the head that release 2's `direct` chose for such inputs."""
    forest_columns = 0
    if form["declared"]:
        feature_map = "ClippedUnitMap" if form["kind"] == "table" else "UnitMap"
    elif form["kind"] == "table":
        feature_map = "JoinedMap" if form["blocks"] else "TableMap"
        # The forest saw at most 12 components of each block of a text's or an image's features.
        narrowed_by = sum(max(stop - start - 12, 0) for start, stop in form["blocks"])
        forest_columns = form["shape"][0] - narrowed_by
    elif form["kind"] == "image":
        feature_map = "MirroredPatchMap" if form["mirrors"] else "PatchMap"
    else:
        feature_map = "KernelMap" if form["kind"] == "signal" else "FeatureMap"
    head = "MultiLabelHead" if form["multi_label"] else "BlendedHead"
    return {
        "backbone": _module(feature_map),
        "head": _module(head, classes=classes, columns=forest_columns),
    }


def _module(name: str, **arguments: object) -> Record:
    return {"name": name, "arguments": arguments}


def _threshold_curve(histograms: Record, label: int) -> Record:
    """Return one class's thresholds, from the histograms of scores that release 2 saved.

    Each of their cells is a flat position in (class, is a case, bin).
    """
    bins = histograms["bins"]
    others: Counter[int] = Counter()
    cases: Counter[int] = Counter()
    for cell, count in zip(histograms["cells"], histograms["counts"], strict=True):
        histogram, place = divmod(cell, bins)
        if histogram // 2 == label:
            (cases if histogram % 2 else others)[place] = count
    falling = sorted(others.keys() | cases.keys(), reverse=True)
    return {
        "thresholds": [_lower_edge(place, bins) for place in falling],
        "found": list(accumulate(cases[place] for place in falling)),
        "false_alarms": list(accumulate(others[place] for place in falling)),
    }


def _lower_edge(place: int, bins: int) -> float:
    """Return a bin's lowest probability, in float32. The bins were even in asinh(log-odds)."""
    if place == 0:
        return 0.0
    log_odds = math.sinh((2 * place / bins - 1) * math.asinh(104))
    probability = min(1 / (1 + math.exp(-log_odds)), 1 - 1e-6)
    return float(struct.unpack("f", struct.pack("f", probability))[0])
