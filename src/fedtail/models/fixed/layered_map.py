"""Fixed features of colour images: two layers of filters, narrowed by principal components.

The first layer's filters read patches of 4×4 pixels, and their rectified responses are averaged on
a 10×10 grid. The second layer's filters read 2×2 patches of that grid's leading components. The
first layer's responses are then averaged in 3×3 cells and the second's in 2×2, and the features
are the leading principal components in each cell. A square root follows each averaging.

So many filters shape few features, and the features' second moments stay small enough to send.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.models.fixed.feature_map import in_pieces
from fedtail.models.fixed.patch_map import MirroredPatchMap, PatchMap, patches, rectified, root
from fedtail.models.input_form import InputForm

#: The side of the first layer's patches in pixels, and of the second layer's in grid points.
FIRST_PATCH, SECOND_PATCH = 4, 2
#: The side of the grid between the layers, and the second layer's cells along each side.
GRID, SECOND_CELLS = 10, 2
_FIRST_THRESHOLD, _SECOND_THRESHOLD = 0.8, 0.4
_LEAST_SIDE = 24


def suits_two_layers(form: InputForm) -> bool:
    """Return whether the inputs are colour images that are large enough for two layers."""
    return form.kind == "image" and form.shape[0] == 3 and min(form.shape[1:]) >= _LEAST_SIDE


class LayeredPatchMap(PatchMap):
    """Return the features of both layers. With no second layer fitted, it is a `PatchMap`."""

    #: Averaging weights from the patches' positions to the grid, as (grid point, position).
    down: Tensor
    across: Tensor
    #: Each leads from responses to components, as (response, component): for the second layer's
    #: input, and for each layer's features.
    grid_axes: Tensor
    first_axes: Tensor
    second_axes: Tensor
    second_filters: Tensor
    second_offsets: Tensor
    second_cells: Tensor

    @staticmethod
    def unfitted() -> dict[str, Tensor]:
        names = ["down", "across", "grid_axes", "first_axes", "second_axes"]
        matrices = {name: torch.empty(0, 0) for name in [*names, "second_filters", "second_cells"]}
        return PatchMap.unfitted() | matrices | {"second_offsets": torch.empty(0)}

    def forward(self, inputs: Tensor) -> Tensor:
        if self.second_axes.shape[0] == 0:
            return super().forward(inputs)
        return in_pieces(self._components, inputs, 64)

    def grid_responses(self, images: Tensor) -> Tensor:
        """Return the first layer's responses on the grid, as (image, grid point, response)."""
        return root(self._grid(images))

    def grid_patches(self, images: Tensor) -> Tensor:
        """Return what the second layer's filters read, as (image, position, value)."""
        return self._patches_of(self._grid(images))

    def first_responses(self, images: Tensor) -> Tensor:
        """Return the first layer's responses, as (image, cell, response)."""
        return self._over_views(lambda views: self._first(self._grid(views)), images)

    def second_responses(self, images: Tensor) -> Tensor:
        """Return the second layer's responses, as (image, cell, response)."""
        return self._over_views(lambda views: self._second(self._grid(views)), images)

    def _over_views(self, compute: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Return the sum of a function over the views of each image, of which this map has one."""
        return in_pieces(compute, images, 2)

    def _components(self, images: Tensor) -> Tensor:
        responses = self._over_views(self._both, images)
        border = self.cells.shape[0] * self.first_axes.shape[0]
        first = responses[:, :border].unflatten(1, (self.cells.shape[0], -1))
        second = responses[:, border:].unflatten(1, (self.second_cells.shape[0], -1))
        by_layer = first.contiguous() @ self.first_axes, second.contiguous() @ self.second_axes
        return torch.cat([components.flatten(1) for components in by_layer], dim=1)

    def _both(self, images: Tensor) -> Tensor:
        grid = self._grid(images)
        return torch.cat([self._first(grid).flatten(1), self._second(grid).flatten(1)], dim=1)

    def _grid(self, images: Tensor) -> Tensor:
        values = patches(images, FIRST_PATCH).contiguous()
        responses = F.linear(values, self.filters.T, self.offsets)
        return torch.cat(rectified(responses, self._on_grid, _FIRST_THRESHOLD), dim=2)

    def _on_grid(self, values: Tensor) -> Tensor:
        height, width, filters = self.down.shape[1], self.across.shape[1], values.shape[2]
        by_row = self.down @ values.reshape(-1, height, width * filters)
        return (self.across @ by_row.reshape(-1, width, filters)).reshape(-1, GRID**2, filters)

    def _first(self, grid: Tensor) -> Tensor:
        return root(self.cells @ grid)

    def _second(self, grid: Tensor) -> Tensor:
        responses = F.linear(self._patches_of(grid), self.second_filters.T, self.second_offsets)
        by_sign = rectified(responses, self.second_cells.matmul, _SECOND_THRESHOLD)
        return root(torch.cat(by_sign, dim=2))

    def _patches_of(self, grid: Tensor) -> Tensor:
        components = (root(grid) @ self.grid_axes).unflatten(1, (GRID, GRID))
        side, shifts = GRID - SECOND_PATCH + 1, range(SECOND_PATCH)
        shifted = [components[:, y : y + side, x : x + side] for y in shifts for x in shifts]
        return torch.cat(shifted, dim=3).flatten(1, 2)


class MirroredLayeredPatchMap(LayeredPatchMap, MirroredPatchMap):
    """Return the summed features of an image and its mirror."""

    def _over_views(self, compute: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return super()._over_views(compute, images) + super()._over_views(compute, images.flip(-1))
