"""Which network a run trains: a built-in one, the user's own, or a pretrained backbone."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedtail.config.options import is_placeholder
from fedtail.config.schema import Model
from fedtail.errors import FedtailError, unknown
from fedtail.models.adapters import AdaptedEncoder
from fedtail.models.catalogue import BUILT_IN, Shape, build_backbone, mlp, with_widths
from fedtail.models.pretrained import BACKBONE_FILES, Pretrained, build_encoder, find_pretrained
from fedtail.models.user_network import Factory, user_backbone
from fedtail.user_code.fingerprints import fingerprint
from fedtail.user_code.loading import imported

#: At the rate that a new head needs, a few steps would wipe out what a backbone has learned.
_BACKBONE_RATE = 0.01
#: The defaults of adapters: their learning rate as a share of the head's, and their rank.
_ADAPTER_RATE = 0.15
_ADAPTER_RANK = 2
_BACKBONE_OPTIONS = ("frozen", "adapters", "adapter_rank", "resolution", "backbone_rate")


@dataclass(frozen=True)
class Network:
    """The model's options, and the factory or pretrained backbone that they name."""

    #: With every default filled in.
    options: Model
    factory: Factory | None = None
    pretrained: Pretrained | None = None
    #: As in `ModelMetadata`. It is true only for a saved model that was trained so.
    keeps_squashed_head: bool = False

    @property
    def frozen(self) -> bool:
        """Return whether training sees a pretrained backbone's features in place of the images."""
        return bool(self.options.frozen)

    @property
    def fingerprints(self) -> dict[str, str]:
        """Return a hash of the network by its name, unless it is built in."""
        if self.pretrained is not None:
            return {self.options.name: self.pretrained.digest[:16]}
        if self.factory is not None:
            return {self.options.name: fingerprint(self.factory)}
        return {}

    def backbone(self, shape: Shape, classes: int, trained: bool = False) -> tuple[nn.Module, int]:
        """Return a backbone and the size of its features. A `trained` one's weights will follow."""
        if self.factory is not None:
            return user_backbone(
                self.factory, self.options, shape, classes, self.keeps_squashed_head
            )
        if self.pretrained is None:
            return build_backbone(self.options, shape)
        if self.frozen:
            return mlp(shape, self.options.widths)
        rank = self.options.adapter_rank
        needs_files = rank is not None or not trained
        with torch.random.fork_rng(devices=[]):
            encoder, features = build_encoder(self.pretrained, weights=needs_files)
        if rank is None:
            encoder.rate_share = self.options.backbone_rate or _BACKBONE_RATE
            return encoder, features
        encoder.rate_share = self.options.backbone_rate or _ADAPTER_RATE
        return AdaptedEncoder(encoder, features, rank), features


def is_reference(name: str) -> bool:
    """Return whether a model's name is `package.module:factory`."""
    module, _, factory = name.partition(":")
    return all(word.isidentifier() for word in (*module.split("."), *factory.split(".")))


def names_a_backbone(name: str) -> bool:
    """Return whether a model's name can only be that of a pretrained backbone or its folder."""
    return not (name in BUILT_IN or is_placeholder(name) or is_reference(name))


def find_network(options: Model, objects: Mapping[str, Any]) -> Network:
    """Return the network that the options name. `objects` stand behind any placeholders."""
    name = options.name
    if name in BUILT_IN:
        _refuse_options(options, "head", *_BACKBONE_OPTIONS)
        return Network(with_widths(options))
    if is_placeholder(name) or is_reference(name):
        _refuse_options(options, "widths", *_BACKBONE_OPTIONS)
        if is_placeholder(name) and name not in objects:
            raise FedtailError("This run's model came from Python. Pass it again as `model`.")
        factory = objects[name] if name in objects else imported(name)
        if not callable(factory):
            raise FedtailError(
                f"The model {name} must be an nn.Module, or a function that makes one."
            )
        return Network(options, factory)

    path = Path(name).expanduser()
    if path.is_file():
        raise FedtailError(
            f"{name} is a file, which --model does not take. Give a function that builds your "
            "network as --model package.module:factory, or a backbone's folder, with config.json "
            "and model.safetensors. To use a trained model, run fedtail predict."
        )
    if "/" not in name and not (path / "config.json").is_file():
        raise unknown("model", name, [*BUILT_IN, "package.module:factory", "owner/pretrained-name"])
    frozen = not options.fine_tunes
    _refuse_options(options, "head", "backbone_rate" if frozen else "widths")
    name = BACKBONE_FILES.located(name)
    pretrained = find_pretrained(name, options)
    settled = {"name": name, "frozen": frozen, "resolution": pretrained.resolution}
    if options.adapters:
        settled["adapter_rank"] = options.adapter_rank or _ADAPTER_RANK
    return Network(options.model_copy(update=settled), pretrained=pretrained)


def _refuse_options(options: Model, *unused: str) -> None:
    """Refuse any of these options that is set."""
    for option in unused:
        if getattr(options, option) not in (None, ()):
            raise FedtailError(f"model.{option} does not apply to the model {options.name}.")
