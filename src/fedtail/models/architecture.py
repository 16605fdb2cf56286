"""A model's modules by name and constructor arguments, so that a model file can build them again.

To let saved models use a new module, add it to `_ARGUMENTS`. Its class's name and its arguments
are then part of the stored format.
"""

from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel
from torch import nn

from fedtail.errors import FedtailError
from fedtail.models.classifier import Classifier
from fedtail.models.fixed.blended_head import BlendedHead, MultiLabelHead
from fedtail.models.fixed.boosted_head import BoostedHead
from fedtail.models.fixed.described_head import DescribedHead
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.joined_map import JoinedMap
from fedtail.models.fixed.kernel_map import KernelMap
from fedtail.models.fixed.layered_map import LayeredPatchMap, MirroredLayeredPatchMap
from fedtail.models.fixed.linear_inputs import LinearInputs
from fedtail.models.fixed.patch_map import MirroredPatchMap, PatchMap
from fedtail.models.fixed.row_map import RowMap
from fedtail.models.fixed.second_opinion import SecondOpinion
from fedtail.models.fixed.table_map import TableMap
from fedtail.models.fixed.unit_map import ClippedUnitMap, UnitMap
from fedtail.models.heads import CosineHead, FrameHead


def _attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    """Return a reader for a module that keeps each constructor argument under the same name."""
    return lambda module: {name: getattr(module, name) for name in names}


def _linear_arguments(layer: nn.Linear) -> dict[str, Any]:
    return _attributes("in_features", "out_features")(layer) | {"bias": layer.bias is not None}


def _scaled_head_arguments(head: CosineHead | FrameHead) -> dict[str, Any]:
    classes, features = head.weight.shape
    scale = head.scale.item() if isinstance(head, FrameHead) else head.scale
    return {"features": features, "classes": classes, "scale": scale}


def _blended_head_arguments(head: BlendedHead) -> dict[str, Any]:
    return {"classes": len(head.bias), "columns": head.columns}


#: Each module that a model file can describe, and how to read its constructor's arguments.
_ARGUMENTS: dict[type[nn.Module], Callable[[Any], dict[str, Any]]] = {
    nn.Identity: _attributes(),
    nn.Flatten: _attributes("start_dim", "end_dim"),
    nn.Linear: _linear_arguments,
    CosineHead: _scaled_head_arguments,
    FrameHead: _scaled_head_arguments,
    FeatureMap: _attributes(),
    TableMap: _attributes(),
    JoinedMap: _attributes(),
    RowMap: _attributes(),
    LinearInputs: _attributes(),
    PatchMap: _attributes(),
    MirroredPatchMap: _attributes(),
    LayeredPatchMap: _attributes(),
    MirroredLayeredPatchMap: _attributes(),
    KernelMap: _attributes(),
    UnitMap: _attributes(),
    ClippedUnitMap: _attributes(),
    BlendedHead: _blended_head_arguments,
    MultiLabelHead: _blended_head_arguments,
    DescribedHead: _blended_head_arguments,
    BoostedHead: lambda head: {"classes": len(head.bias)},
    SecondOpinion: _attributes("backbone", "head", "share"),
}
_BY_NAME = {kind.__name__: kind for kind in _ARGUMENTS}


class ModuleDescription(BaseModel, frozen=True):
    """One module's class and constructor arguments. Its tensors are saved apart from this."""

    name: str
    arguments: dict[str, "bool | int | float | str | ModuleDescription"]

    @classmethod
    def of(cls, module: nn.Module | None) -> Self | None:
        """Return a module's description, or None unless it and all inside it are listed above."""
        if type(module) not in _ARGUMENTS:
            return None
        assert module is not None
        arguments = _ARGUMENTS[type(module)](module)
        for name, value in arguments.items():
            if isinstance(value, nn.Module):
                arguments[name] = cls.of(value)
        if None in arguments.values():
            return None
        return cls(name=type(module).__name__, arguments=arguments)

    def build(self) -> nn.Module:
        """Return the module, ready for its saved tensors."""
        arguments = {
            name: value.build() if isinstance(value, ModuleDescription) else value
            for name, value in self.arguments.items()
        }
        try:
            return _BY_NAME[self.name](**arguments)
        except (KeyError, TypeError):
            raise FedtailError(
                f"This fedtail cannot build the model's {self.name}. Upgrade fedtail to open it."
            ) from None


class Architecture(BaseModel, frozen=True):
    """A classifier's modules.

    One is None where it is built in another way: by the network that `--model` names, or by a
    user's own part. Most models have no companion.
    """

    backbone: ModuleDescription | None = None
    head: ModuleDescription | None = None
    companion: ModuleDescription | None = None

    @classmethod
    def of(cls, model: Classifier) -> Self:
        """Return the description of a classifier, which need not be fitted."""
        return cls(
            backbone=ModuleDescription.of(model.backbone),
            head=ModuleDescription.of(model.head),
            companion=ModuleDescription.of(model.companion),
        )
