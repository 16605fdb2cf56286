"""Two layers of filters for colour images, and the weighted discriminant on them."""

import numpy as np
import pytest
import torch
from array_sites import ArraySites, ThroughTypes
from invented_samples import blobs, waves
from safetensors.torch import load_file
from scipy.optimize import brentq
from sklearn.decomposition import PCA
from torch.nn import functional as F

import fedtail
from fedtail.direct import discriminant_head
from fedtail.direct.feature_moments import decompose, describe_map, sum_moments
from fedtail.direct.features import patch_layers
from fedtail.direct.learner import Direct
from fedtail.models.fixed.feature_map import FeatureMap
from fedtail.models.fixed.layered_map import LayeredPatchMap
from fedtail.models.fixed.patch_map import MirroredPatchMap

SHAPE = (3, 24, 26)
INPUTS, LABELS = waves([24, 10, 6], SHAPE)
NEW_INPUTS, NEW_LABELS = waves([8, 8, 8], SHAPE, seed=1)
SMALL = Direct(features=72)


@pytest.fixture(scope="module", autouse=True)
def few_images_are_enough():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patch_layers, "_LEAST_IMAGES", len(LABELS))
        yield


def sites_with(inputs=INPUTS, labels=LABELS, **options):
    return ArraySites(inputs, labels, kind="image", mirrors=True, **options)


@pytest.fixture(scope="module")
def fitted(few_images_are_enough):
    sites = sites_with()
    return sites, sites.fit(SMALL, transport=ThroughTypes)


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, LayeredPatchMap))


def test_it_learns_and_sends_exactly_what_it_declares(fitted):
    sites, model = fitted
    assert model(NEW_INPUTS).argmax(dim=1).tolist() == NEW_LABELS.tolist()
    declared = {item.name for item in SMALL.items(sites.schema, "direct").values()}
    assert sites.journal.items == declared >= {"direct: layer_moments"}


def test_an_image_and_its_mirror_get_the_same_logits(fitted):
    _, model = fitted
    torch.testing.assert_close(model(NEW_INPUTS.flip(-1)), model(NEW_INPUTS))


def test_the_features_are_those_of_plain_convolutions(fitted):
    buffers = {name: b.double() for name, b in layers_of(fitted[1]).state_dict().items()}
    images = NEW_INPUTS[:3].double()

    def both_signs(responses, threshold):
        return F.relu(torch.cat([responses, -responses], dim=1) - threshold)

    def components(responses, layer):
        cells = buffers["cells" if layer == "first" else "second_cells"]
        pooled = (responses.flatten(2) @ cells.T + 1e-3).sqrt()
        return (pooled.mT @ buffers[f"{layer}_axes"]).flatten(1)

    def patch_means(values):
        return F.avg_pool2d(values.mean(dim=1, keepdim=True), 4, stride=1)

    contrast = (patch_means(images**2) - patch_means(images) ** 2 + 0.1).sqrt()
    first = F.conv2d(images, buffers["filters"].T.unflatten(1, (3, 4, 4))) / contrast
    first = both_signs(first + buffers["offsets"][:, None, None], 0.8)
    grid = buffers["down"] @ first @ buffers["across"].T
    narrowed = torch.einsum("nryx,rc->ncyx", (grid + 1e-3).sqrt(), buffers["grid_axes"])
    kernels = buffers["second_filters"].unflatten(0, (2, 2, -1)).permute(3, 2, 0, 1)
    second = both_signs(F.conv2d(narrowed, kernels, buffers["second_offsets"]), 0.4)
    expected = torch.cat([components(grid, "first"), components(second, "second")], dim=1)
    torch.testing.assert_close(LayeredPatchMap(**buffers)(images), expected, atol=1e-4, rtol=1e-4)


def test_the_axes_are_scikit_learns_principal_components(fitted):
    layers = layers_of(fitted[1])
    responses = layers.second_responses(INPUTS).flatten(0, 1).double()
    variances = responses.var(dim=0, correction=0)
    standardised = responses / (variances + 0.01 * variances.median()).sqrt()
    expected = PCA(3, svd_solver="full").fit_transform(standardised.numpy())
    found = (responses - responses.mean(dim=0)) @ layers.second_axes[:, :3].double()
    np.testing.assert_allclose(found.abs(), np.abs(expected), atol=1e-3)


def test_the_spread_of_images_over_sites_does_not_matter(fitted):
    _, model = fitted
    spread = sites_with(owners=torch.arange(len(LABELS)) % 3).fit(SMALL)
    torch.testing.assert_close(layers_of(spread).second_filters, layers_of(model).second_filters)
    np.testing.assert_allclose(
        spread(NEW_INPUTS).softmax(1), model(NEW_INPUTS).softmax(1), atol=2e-3
    )


def test_a_withheld_item_leaves_one_layer_with_a_warning():
    warnings = []
    model = sites_with().fit(SMALL, withheld=["layer_cluster_sums"], warn=warnings.append)
    assert "one layer of filters" in warnings[0]
    layers = layers_of(model)
    one = MirroredPatchMap(filters=layers.filters, offsets=layers.offsets, cells=layers.cells)
    assert torch.equal(layers(NEW_INPUTS), one(NEW_INPUTS))


@pytest.mark.parametrize("inputs", [INPUTS[:-1], INPUTS[:, :1], INPUTS[:, :, :23]])
def test_few_or_grey_or_small_images_send_nothing_of_a_second_layer(inputs):
    schema = sites_with(inputs, LABELS[: len(inputs)]).schema
    assert not any("layer" in name for name in SMALL.items(schema, "direct"))


def test_it_fits_blank_images_patients_with_several_images_and_several_labels():
    blank = sites_with(torch.zeros_like(INPUTS)).fit(Direct(features=1))
    assert blank(NEW_INPUTS).isfinite().all()
    grouped = sites_with(groups=torch.arange(len(LABELS)) // 2).fit(SMALL)
    assert grouped(NEW_INPUTS).argmax(dim=1).eq(NEW_LABELS).float().mean() > 0.9
    several = sites_with(labels=F.one_hot(LABELS).char()).fit(SMALL)
    assert several(NEW_INPUTS).argmax(dim=1).eq(NEW_LABELS).float().mean() > 0.9


def test_the_weighted_discriminant_leaves_one_out_as_a_refit_does():
    inputs, labels = blobs([30, 8, 3], columns=12, dtype=torch.float64)
    counts = labels.bincount().numpy()
    weights = (counts**-0.5).astype(np.float32).astype(float)
    sites = ArraySites(inputs, labels)
    source = sites.population().sample(), describe_map(FeatureMap()), torch.arange(12)
    moments = sites.run(sum_moments(*source, torch.from_numpy(weights), 1))
    spectrum = decompose(moments.without(None), within=True, standardise=False)
    coordinates = (inputs - spectrum.centre) @ spectrum.basis
    found = discriminant_head.leave_one_out(spectrum, torch.tensor(0.25), coordinates, labels)
    inputs, labels, weights = inputs.numpy(), labels.numpy(), weights / (weights @ counts)

    def fit(kept):
        means = np.stack([inputs[kept & (labels == label)].mean(axis=0) for label in range(3)])
        residuals = (inputs - means[labels])[kept]
        within = residuals.T * weights[labels[kept]] @ residuals
        return means, within, np.linalg.inv(within + 0.25 * np.eye(12))

    _, within, precision = fit(labels >= 0)
    trace = np.trace(precision @ within)
    noise = brentq(lambda t: counts @ (weights * t / (1 + weights * t)) - trace, 0, 1e6)
    for row in range(len(labels)):
        kept = np.arange(len(labels)) != row
        means, _, precision = fit(kept)
        gaps = inputs[row] - means
        expected = (noise / np.bincount(labels[kept]) - (gaps @ precision * gaps).sum(axis=1)) / 2
        np.testing.assert_allclose(found[row] - found[row].mean(), expected - expected.mean())


@pytest.mark.slow
def test_a_masked_run_is_saved_and_exported():
    pytest.importorskip("onnxruntime")
    inputs, labels = waves([50, 20, 12], SHAPE)
    pixels = (80 * inputs + 128).clamp(0, 255).to(torch.uint8).numpy()
    options = {"clients": 3, "secure": True, "workers": 1, "set": {"training.augment": "flip"}}
    fedtail.run(data=(pixels, labels.numpy()), method="direct(features=72)", out="r", **options)
    assert load_file("r/model.safetensors")["backbone.second_axes"].numel() > 0
    model = fedtail.load("r")
    assert (model.predict_proba(pixels).argmax(axis=1) == labels.numpy()).mean() > 0.9
    model.export("m.onnx")  # It refuses a graph that differs from the model.
