"""Segment a photograph by mean shift, and paint each region with its mean colour."""

import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from settings import read_settings
from sklearn.datasets import load_sample_image

import torchdensity as td

settings = read_settings(__file__, __doc__)
photo = (
    Image.open(settings.image)
    if settings.image
    else Image.fromarray(load_sample_image("china.jpg"))
)
photo = ImageOps.exif_transpose(photo).convert("RGB")
photo.thumbnail((settings.longest_side, settings.longest_side))
image = np.array(photo)

start = time.perf_counter()
labels = td.functional.segment(
    image, settings.colour_bandwidth, settings.position_bandwidth, settings.min_size, progress=True
)
print(f"{labels.size:,} pixels, {labels.max() + 1} segments, {time.perf_counter() - start:.1f} s")

sums = [np.bincount(labels.ravel(), channel.ravel()) for channel in np.moveaxis(image, 2, 0)]
palette = (np.array(sums) / np.bincount(labels.ravel())).T.round().astype(np.uint8)
Path(settings.out).parent.mkdir(parents=True, exist_ok=True)
Image.fromarray(np.hstack([image, palette[labels]])).save(settings.out)
print(f"Saved {settings.out}")
