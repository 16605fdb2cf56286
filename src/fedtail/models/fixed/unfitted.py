"""Which feature map and head `direct` fits for each kind of input."""

from torch import nn

from fedtail.models.fixed.blended_head import BlendedHead, MultiLabelHead
from fedtail.models.fixed.boosted_head import BoostedHead
from fedtail.models.fixed.described_head import DescribedHead
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.kernel_map import KernelMap
from fedtail.models.fixed.layered_map import (
    LayeredPatchMap,
    MirroredLayeredPatchMap,
    suits_two_layers,
)
from fedtail.models.fixed.patch_map import MirroredPatchMap, PatchMap
from fedtail.models.fixed.row_map import RowMap
from fedtail.models.fixed.unit_map import ClippedUnitMap, UnitMap
from fedtail.models.input_form import InputForm


def unfitted_modules(form: InputForm, classes: int) -> tuple[FeatureMap, nn.Module]:
    """Return the feature map and the head into which the fitted tensors go."""
    head = MultiLabelHead if form.multi_label else BlendedHead
    if form.declared:
        return ClippedUnitMap() if form.kind == "table" else UnitMap(), head(classes)
    if form.kind == "table":
        return RowMap(), BoostedHead(classes)
    if suits_two_layers(form):
        return MirroredLayeredPatchMap() if form.mirrors else LayeredPatchMap(), head(classes)
    if form.kind == "image":
        return MirroredPatchMap() if form.mirrors else PatchMap(), head(classes)
    if form.kind == "signal":
        return KernelMap(), head(classes)
    if form.described and not form.multi_label:
        return FeatureMap(), DescribedHead(classes)
    return FeatureMap(), head(classes)
