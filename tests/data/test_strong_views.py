"""Strong augmentation, against Pillow and against images worked by hand."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from support import run, weights, write_idx

from fedtail.data import strong_views
from fedtail.data.feed import augmented
from fedtail.data.strong_views import STRONG_DRAWS, strong_view

PIXELS = np.random.default_rng(0).integers(40, 200, (256, 256), dtype=np.uint8)
#: The columns of the draws for the flip, the rotation, the shift along x and the inversion.
FLIP, ROTATION, SHIFT_X, INVERSION = 2, 5, 8, 12


def plain_draws():
    """Draws for a centred crop, no flip, no operation, and a square that lies outside."""
    return torch.tensor([[0.5, 0.5, 0.9, -1, -1] + [0.9] * (STRONG_DRAWS - 5)])


@pytest.mark.parametrize(
    ("change", "strength", "by_pillow", "levels"),
    [
        (strong_views.equalised, 0, ImageOps.equalize, 3),
        (strong_views.stretched, 0, ImageOps.autocontrast, 1),
        (strong_views.inverted, 0, ImageOps.invert, 0),
        (strong_views.solarised, 0.5, ImageOps.solarize, 0),
        (strong_views.posterised, 0.75, lambda image: ImageOps.posterize(image, 5), 0),
        (strong_views.brightened, 0.5, lambda i: ImageEnhance.Brightness(i).enhance(1.45), 1),
        (strong_views.contrasted, -0.5, lambda i: ImageEnhance.Contrast(i).enhance(0.55), 1.5),
    ],
)
def test_a_tone_change_is_pillow_s(change, strength, by_pillow, levels):
    found = 255 * change(torch.from_numpy(PIXELS / 255)[None, None], torch.tensor(strength))
    expected = np.asarray(by_pillow(Image.fromarray(PIXELS)))
    np.testing.assert_allclose(found[0, 0], expected, atol=levels + 1e-3)


def test_colour_and_sharpness():
    colour = torch.tensor([0.2, 0.4, 0.6]).view(1, 3, 1, 1)
    faded = strong_views.saturated(colour, torch.tensor(-1.0))
    assert faded.flatten().tolist() == pytest.approx([0.38, 0.4, 0.42])
    dot = torch.zeros(1, 1, 5, 5)
    dot[..., 2, 2] = 0.9
    blurred = strong_views.sharpened(dot, torch.tensor(-1.0))
    assert blurred[0, 0, 2].tolist() == pytest.approx([0, 0.09, 0.18, 0.09, 0])


def test_each_draw_does_its_one_thing():
    images = torch.rand(1, 3, 8, 10)

    def view(columns, values):
        draws = plain_draws()
        draws[0, columns] = torch.tensor(values)
        return strong_view(images, draws)

    assert strong_view(images, plain_draws()).equal(images)
    assert view(FLIP, 0.1).equal(images.flip(3))
    assert view(INVERSION, 0.1).equal(1 - images)
    # The lowest draw shifts by three of the ten columns, and the highest crop by one row.
    assert view(SHIFT_X, 0.0).equal(torch.nn.functional.pad(images, (3, -3)))
    assert view(0, 0.99).equal(torch.nn.functional.pad(images, (0, 0, -1, 1)))
    blanked = images.clone()
    blanked[..., 2:6, 3:7] = 0
    assert view([3, 4], [0.5, 0.5]).equal(blanked)


def test_a_rotation_is_pillow_s():
    draws = plain_draws()
    draws[0, ROTATION] = 0
    found = 255 * strong_view(torch.from_numpy(PIXELS / 255)[None, None], draws.double())
    expected = np.asarray(Image.fromarray(PIXELS).rotate(-30))
    assert np.isclose(found[0, 0], expected).mean() > 0.99


def test_an_image_s_view_keeps_its_range_and_ignores_the_rest_of_the_batch():
    images, draws = 7 * torch.rand(200, 3, 8, 8) - 2, torch.rand(200, STRONG_DRAWS)
    views = strong_view(images, draws)
    assert -2.001 < views.min() < views.max() < 5.001
    torch.testing.assert_close(strong_view(images[50:60], draws[50:60]), views[50:60])


def test_the_flip_mirrors_the_images_with_low_draws():
    images = torch.arange(6, dtype=torch.uint8).view(2, 1, 3, 1)
    flipped = augmented(images, torch.tensor([[0, 0, 0.7], [0, 0, 0.2]]), "flip")
    assert flipped.flatten().tolist() == [0, 1, 2, 5, 4, 3]


@pytest.mark.parametrize(("method", "augment"), [("fedavg", "strong"), ("fedyoyo", "none")])
def test_strong_views_change_training_alike_in_both_runtimes(method, augment):
    options = {"data": write_idx("idx", train=20, test=2), "model": "mlp", "rounds": 2}
    settings = {"training.precision": "float64", "scoring.window": 1}
    plain = weights(run(**options, set=settings).path)
    settings["training.augment"] = augment
    general, batched = (
        weights(run(**options, method=method, runtime=runtime, set=settings).path)
        for runtime in ("general", "batched")
    )
    torch.testing.assert_close(batched, general, rtol=0, atol=1e-9)
    assert not torch.allclose(plain["head.weight"], general["head.weight"])
