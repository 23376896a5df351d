"""Segment a photograph by mean shift on colour and position; every pixel gets a label."""

import time
from pathlib import Path

import numpy as np
import torch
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
device = "cuda" if torch.cuda.is_available() else "cpu"
colours = torch.tensor(np.array(photo), device=device).flatten(0, 1).float()
positions = torch.cartesian_prod(torch.arange(photo.height), torch.arange(photo.width)).to(colours)

start = time.perf_counter()
bandwidth = [settings.colour_bandwidth] * 3 + [settings.position_bandwidth] * 2
model = td.MeanShift(bandwidth, progress=True).fit(torch.cat([colours, positions], 1))
print(
    f"{len(colours):,} pixels, {len(model.cluster_centers_)} segments, {time.perf_counter() - start:.1f} s"
)

painted = (
    model.cluster_centers_[model.labels_, :3].round().byte().cpu().reshape(photo.height, -1, 3)
)
Path(settings.out).parent.mkdir(parents=True, exist_ok=True)
Image.fromarray(np.hstack([np.array(photo), painted.numpy()])).save(settings.out)
print(f"Saved {settings.out}")
