"""The ``segment`` command, on pictures whose regions are known."""

from pathlib import Path

import numpy as np
import pytest
from fixtures.command import refused, run
from PIL import Image

from torchdensity.cli import segmenting

LEFT = np.tile(np.arange(16) < 6, (12, 1))
COLOURS = np.where(LEFT[..., None], [200, 30, 30], [20, 40, 180])
# Noise that averages to nothing over each half.
NOISE = np.where(np.indices(LEFT.shape).sum(0) % 2, 3, -3)[..., None]
PHOTO = (COLOURS + NOISE).astype(np.uint8)


@pytest.fixture(autouse=True)
def _photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PHOTO).save("photo.png")


def test_regions_are_painted_in_their_mean_colour():
    assert "Found 2 regions" in run("segment photo.png")
    np.testing.assert_array_equal(Image.open("photo-segments.png"), COLOURS)
    assert "exists" in refused("segment photo.png")
    assert "also an input" in refused("segment photo.png --out photo.png")


@pytest.mark.parametrize("kind", ["turned", "deep", "palette", "transparent"])
def test_labels_of_other_kinds_of_image(kind):
    exif, expected = Image.Exif(), LEFT
    image = Image.fromarray(PHOTO)
    if kind == "turned":
        exif[0x0112], expected = 6, np.rot90(LEFT, -1)
    elif kind == "deep":
        image = Image.fromarray(PHOTO[..., 0].astype(np.uint16) * 257)
    elif kind == "palette":
        image = image.quantize(4)
    else:
        image = Image.fromarray(np.dstack([PHOTO, LEFT.astype(np.uint8) * 255]))
    image.save("other.png", exif=exif)
    run("segment other.png --out labels.npy")
    labels = np.load("labels.npy")
    np.testing.assert_array_equal(labels == labels[0, 0], expected)
    assert labels.min() == (-1 if kind == "transparent" else 0)
    run("segment other.png --out painted.png")
    assert len(np.unique(np.array(Image.open("painted.png")).reshape(LEFT.size, -1), axis=0)) == 2


def test_unreadable_and_oversized_images(monkeypatch):
    Path("words.jpg").write_text("not a picture")
    assert "not an image" in refused("segment words.jpg")
    Path("cut.png").write_bytes(Path("photo.png").read_bytes()[:60])
    assert "cannot read cut.png" in refused("segment cut.png")
    monkeypatch.setattr(segmenting, "MAX_PIXELS", 100)
    assert "over the limit of 100 pixels" in refused("segment photo.png")
    assert not list(Path().glob("*segments*"))
