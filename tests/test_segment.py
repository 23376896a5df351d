"""Segmenting images: known regions, the pixels' climbs, and what is refused."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn import datasets, metrics

import torchdensity as td
from torchdensity._engine.dispatch import named_backend
from torchdensity.functional import segment


@pytest.fixture(params=["torch", "numba"])
def loops(request):
    with td.use_backend(request.param):
        yield request.param


def shapes(channels, noise=3.0):
    """A ground, a disc, and two squares of one colour that do not touch."""
    rows, columns = np.mgrid[:24, :37]
    truth = ((rows - 12) ** 2 + (columns - 9) ** 2 < 40).astype(int)
    truth[2:9, 24:33], truth[14:22, 24:33] = 2, 3
    image = np.array([30.0, 120, 220, 220])[truth, None].repeat(channels, 2)
    return image + np.random.default_rng(0).normal(size=image.shape) * noise, truth


def same_partition(one, other):
    return metrics.adjusted_rand_score(np.ravel(one), np.ravel(other)) == 1


def climbed_colours(colours, spread):
    """Plain mean shift from every pixel, in float64."""
    places = np.indices(colours.shape[:2]).transpose(1, 2, 0) / spread
    data = torch.tensor(np.concatenate([colours, places], 2)).flatten(0, 1)
    ends, moving = data.clone(), torch.arange(len(data))
    while len(moving):
        moved = (-torch.cdist(ends[moving], data).square() / 2).softmax(1) @ data
        still = (moved - ends[moving]).norm(dim=1) > 1e-3
        ends[moving], moving = moved, moving[still]
    return ends[:, :-2].reshape(colours.shape)


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_finds_connected_regions(loops, channels):
    image, truth = shapes(channels)
    assert same_partition(segment(image, 14, 4), truth)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize(("share", "least"), [(False, 0.999), (True, 0.99)])
def test_pixels_end_where_brute_force_takes_them(channels, share, least):
    photo = datasets.load_sample_image("china.jpg")[100:122, 200:235] / 14
    colours = photo[..., np.arange(channels) % 3]
    ends = named_backend("numba", "modes.{}_pixels").loops.climb_pixels(
        torch.tensor(colours).float(), 3.0, share, 2000, lambda _: None
    )
    assert ((ends - climbed_colours(colours, 3.0)).norm(dim=2) < 0.05).float().mean() >= least


def test_a_flat_image_is_one_region_across_tiles():
    with td.use_backend("numba"):
        assert not segment(np.full((140, 270), 7, np.uint8), 5, 2).any()


def test_a_small_region_joins_the_neighbour_most_like_it(loops):
    image = np.zeros((12, 20))
    image[:, 10:], image[4:7, 7:11] = 200, 130
    assert segment(image, 5, 3, min_size=12).max() == 2
    assert np.array_equal(segment(image, 5, 3, min_size=13), image > 0)


@given(st.integers(0, 99), st.integers(1, 30), st.integers(1, 25), st.integers(0, 40))
def test_regions_are_connected_and_large_enough(seed, height, width, least):
    image = np.random.default_rng(seed).integers(0, 4, (height, width)) * 60
    with td.use_backend("numba"):
        labels = segment(image, 10, 2, least)
    assert np.bincount(labels.ravel()).min() >= max(1, min(least, image.size))
    assert all(ndimage.label(labels == k)[1] == 1 for k in range(labels.max() + 1))


def test_takes_tensors_channels_first_and_a_bandwidth_for_each(capsys):
    image, truth = shapes(3)
    scaled = torch.tensor(image * [1, 1e-3, 1e4] + 1e6).permute(2, 0, 1)
    before = scaled.clone()
    labels = segment(scaled, [14, 14e-3, 14e4], 4, channel_axis=0, progress=True)
    assert labels.dtype == torch.long and same_partition(labels, truth)
    assert torch.equal(scaled, before) and "segment" in capsys.readouterr().err


def test_masked_pixels_may_hold_anything(loops):
    image, truth = shapes(3)
    image[:, 18:20], truth[:, 18:20] = np.nan, -1
    truth[:, 20:][truth[:, 20:] == 0] = 4
    labels = segment(image, 14, 4, 50, mask=truth >= 0)
    assert same_partition(labels, truth) and np.unique(labels).tolist() == [-1, 0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("image", "arguments", "message"),
    [
        (np.zeros(5), (1, 1), r"\(H, W\)"),
        (np.zeros((3, 20, 20)), (1, 1), "channel_axis=0"),
        (np.broadcast_to(np.uint8(0), (50_000, 50_000)), (1, 1), "limits"),
        ([[0, np.nan]], (1, 1), r"pixel \[0, 1\]"),
        ([[0, 1e30]], (1, 1), "color_bandwidth"),
        (np.zeros((9, 9, 3)), ([1, 1], 1), "3 channels"),
        (np.zeros((9, 9)), (1, 0), "position_bandwidth"),
    ],
)
def test_bad_input_is_named(image, arguments, message):
    with pytest.raises(ValueError, match=message):
        segment(image, *arguments)
