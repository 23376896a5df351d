"""The ``segment`` command."""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from torchdensity.cli.messages import counted, note
from torchdensity.cli.models import choose_device
from torchdensity.functional._segment import MAX_PIXELS, segment
from torchdensity.serialization import replacing

_READ_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
_PICTURES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp")
_COLOR_BANDWIDTH = 14 / 255  # of the range from black to white


class _Photo(NamedTuple):
    pixels: np.ndarray  # (H, W, C)
    alpha: np.ndarray | None
    profile: bytes | None  # what the colours mean


def _read(path: Path) -> _Photo:
    oversized = ValueError(f"{path} is over the limit of {MAX_PIXELS:,} pixels; scale it down")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(path, formats=_READ_FORMATS)
        with opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise oversized
            if opened.format != "MPO" and getattr(opened, "n_frames", 1) > 1:
                note(f"{path} has several frames; segmenting the first.")
            image = ImageOps.exif_transpose(opened) or opened
            if image.mode[0] in "IF":  # grey, deeper than 8 bits
                return _Photo(np.array(image)[..., None], None, None)
            mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
            profile = None if image.mode == "CMYK" else image.info.get("icc_profile")
            if not image.has_transparency_data:
                return _Photo(np.atleast_3d(np.array(image.convert(mode))), None, profile)
            pixels = np.array(image.convert(mode + "A"))
            return _Photo(pixels[..., :-1], pixels[..., -1], profile)
    except Image.DecompressionBombError:
        raise oversized from None
    except UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in {', '.join(_READ_FORMATS)} format") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _painted(photo: _Photo, labels: np.ndarray) -> Image.Image:
    """Each region in its mean colour."""
    regions = labels.ravel() + 1
    sizes, channels = np.bincount(regions).clip(1), photo.pixels.reshape(len(regions), -1).T
    means = np.stack([np.bincount(regions, channel) / sizes for channel in channels], 1)
    means = means if photo.pixels.dtype.kind == "f" else means.round()
    pixels = means.astype(photo.pixels.dtype)[labels + 1]
    pixels = pixels if photo.alpha is None else np.dstack([pixels, photo.alpha])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def segment_image(
    image: Path,
    out: Path | None,
    color_bandwidth: float | None,
    position_bandwidth: float,
    min_size: int,
    device: str | None,
) -> None:
    if out is None:
        out = image.with_name(f"{image.stem}-segments.png")
        if out.exists():
            raise ValueError(f"{out} exists; pass --out to replace it, or to choose another name")
    if (suffix := out.suffix.lower()) not in (".npy", *_PICTURES):
        raise ValueError(f"--out {out} must end in .npy, or one of {', '.join(_PICTURES)}")
    chosen = choose_device(device)
    with replacing(out) as draft:
        photo = _read(image)
        deep = photo.pixels.dtype != np.uint8
        if deep and suffix not in (".npy", ".tif", ".tiff", ".png" * (photo.pixels.itemsize == 2)):
            raise ValueError(
                f"{image} has more bits a pixel than {suffix} holds; write .tif or .npy"
            )
        if color_bandwidth is None:
            color_bandwidth = _COLOR_BANDWIDTH * ((np.ptp(photo.pixels) or 1) if deep else 255)
        found = segment(
            torch.from_numpy(photo.pixels.astype(np.float32)).to(chosen),
            float(color_bandwidth),
            position_bandwidth,
            min_size,
            channel_axis=-1,
            mask=None if photo.alpha is None else torch.from_numpy(photo.alpha > 0).to(chosen),
            progress=sys.stderr.isatty(),
        )
        labels = found.cpu().numpy()
        if suffix == ".npy":
            with draft.open("wb") as file:
                np.save(file, labels)
        else:
            picture = _painted(photo, labels)
            opaque = suffix in (".jpg", ".jpeg") and photo.alpha is not None
            picture = picture.convert(picture.mode[:-1]) if opaque else picture
            picture.save(draft, icc_profile=photo.profile)
    note(f"Found {counted(int(labels.max()) + 1, 'region')}; wrote {out}.")
