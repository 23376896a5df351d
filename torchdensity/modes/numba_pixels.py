"""Every pixel's climb, with three ways to reuse the work of earlier ones.

A pixel among like pixels that end alike does not climb. A path that meets an earlier one takes its
end. And near a point where the step was measured, it follows from the covariance measured there,
which is the derivative of the kernel-weighted mean.
"""

import functools
import math
import queue
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba.lanes import pointer
from torchdensity._runtime.compiling import REORDERABLE, Jit, entry, inner
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks
from torchdensity.modes.landscape import STEP_TOLERANCE
from torchdensity.modes.numba_window import STRIP, lay_out, measure, new_window

VARIANTS = [()]

# Work is shared within a tile, so the answer does not depend on the number of threads.
_TILE = 128
_COARSEST = 8
# In bandwidths. Together these cost under 0.1% of a photograph's pixels their mode.
_LIKE_COLOUR, _LIKE_END = 0.3, 0.05
_PATH_CELL = 0.02
_TRUSTED = 0.18
_MODEL_COLOUR_CELL, _MODEL_POSITION_CELL = 0.8, 0.4

_PATH_SLOTS, _MODEL_SLOTS, _MODELS_IN_A_SLOT = 2**16, 2**12, 8
# Where a linear model's parts begin, and its length.
_ANCHOR, _STEP, _COVARIANCE, _MODEL = 0, 5, 10, 35


class _Memory(NamedTuple):
    """One tile's. When two cells share a slot, the older is forgotten, which only costs time."""

    point: np.ndarray  # (C + 2,)
    step: np.ndarray
    cells: np.ndarray  # that paths have entered
    visitors: np.ndarray  # the pixel whose path was first in each
    models: np.ndarray
    made: np.ndarray  # how many models each slot has been given


@functools.partial(inner, inline="always")
def _cell(point: Jit, channels: int, in_colour: float, in_position: float) -> int:
    """A hash of the cell that holds the point, given the cells to a bandwidth."""
    key = 1
    for d in range(channels + 2):
        index = math.floor(point[d] * (in_colour if d < channels else in_position))
        key = (key + index) * 0x2545F4914F6CDD1D
        key ^= key >> 29
    return key


@functools.partial(inner, fastmath=REORDERABLE)
def _predict(model: Jit, point: Jit, step: Jit) -> bool:
    """The step by a linear model, and whether the point is near enough for that to be trusted."""
    tilt = distance = 0.0
    for i in range(5):
        pull, offset = 0.0, point[i] - model[_ANCHOR + i]
        for j in range(5):
            pull += model[_COVARIANCE + 5 * i + j] * (point[j] - model[_ANCHOR + j])
        step[i] = model[_STEP + i] + pull - offset
        tilt, distance = tilt + pull * offset, distance + offset * offset
    # The tilt is the variance of the change in the log weights, which the error grows with.
    return tilt + 0.05 * distance < _TRUSTED**2


@functools.partial(inner, inline="always")
def _find_model(memory: Jit, point: Jit, step: Jit) -> Jit:
    """A model that gave the step, and True; or room for a new one, and False."""
    key = _cell(point, 3, 1 / _MODEL_COLOUR_CELL, 1 / _MODEL_POSITION_CELL)
    slot = (key >> 8) & (_MODEL_SLOTS - 1)
    made, first = memory.made[slot], slot * _MODELS_IN_A_SLOT
    for age in range(min(made, _MODELS_IN_A_SLOT)):
        model = pointer(memory.models, (first + (made - 1 - age) % _MODELS_IN_A_SLOT) * _MODEL)
        if _predict(model, point, step):
            return model, True
    memory.made[slot] += 1
    return pointer(memory.models, (first + made % _MODELS_IN_A_SLOT) * _MODEL), False


@inner
def _climb(
    picture: Jit, pixel: int, limit: int, share: bool, window: Jit, memory: Jit, ends: Jit
) -> int:
    """Returns the pixel whose end this one shares: itself, if it went all the way."""
    strips, row, column = picture.strips, pixel // picture.width, pixel % picture.width
    channels, point, step = len(strips), pointer(memory.point, 0), pointer(memory.step, 0)
    for c in range(channels):
        point[c] = strips[c, column // STRIP, row, column % STRIP]
    point[channels], point[channels + 1] = row / picture.spread, column / picture.spread
    model, modelled, travelled = pointer(memory.models, 0), share and channels == 3, 0.0
    for taken in range(limit):
        if share and travelled > _PATH_CELL / 2:
            key, travelled = _cell(point, channels, 1 / _PATH_CELL, 1 / _PATH_CELL), 0.0
            slot = (key >> 8) & (_PATH_SLOTS - 1)
            if memory.cells[slot] != key:
                memory.cells[slot], memory.visitors[slot] = key, pixel
            elif memory.visitors[slot] != pixel:
                return memory.visitors[slot]
        known, length = modelled and taken > 0 and _predict(model, point, step), 0.0
        if modelled and not known:
            model, known = _find_model(memory, point, step)
        if known:
            for d in range(5):
                length += step[d] * step[d]
        # Only a measured step ends a climb.
        if length <= STEP_TOLERANCE**2:
            measure(picture, point, window)
            length = 0.0
            for d in range(channels + 2):
                step[d] = window.step[d]
                length += step[d] * step[d]
            for i in range(5):
                model[_ANCHOR + i], model[_STEP + i] = point[i], step[i]
                for j in range(5):
                    model[_COVARIANCE + 5 * i + j] = window.covariance[i, j]
        for d in range(channels + 2):
            point[d] += step[d]
        if length <= STEP_TOLERANCE**2:
            break
        travelled += math.sqrt(length)
    for c in range(channels):
        ends[pixel, c] = point[c]
    return pixel


@inner
def _look_alike(picture: Jit, pixel: int, down: int, across: int, ends: Jit) -> int:
    """Of four pixels around this one, the most like it; -1 unless it is alike and all end alike."""
    strips, row, column = picture.strips, pixel // picture.width, pixel % picture.width
    first = best = pixel + down * picture.width + across
    least = np.inf
    for _ in range(4):
        y, x, unlike, apart = row + down, column + across, 0.0, 0.0
        other = y * picture.width + x
        for c in range(len(strips)):
            own = strips[c, column // STRIP, row, column % STRIP]
            unlike += (strips[c, x // STRIP, y, x % STRIP] - own) ** 2
            apart += (ends[other, c] - ends[first, c]) ** 2
        if apart > _LIKE_END**2:
            return -1
        if unlike < least:
            least, best = unlike, other
        down, across = -across, down
    return best if least <= _LIKE_COLOUR**2 else -1


@entry
def _climb_tile(
    picture: Jit, box: Jit, limit: int, share: bool, window: Jit, memory: Jit, ends: Jit
) -> None:
    """From a coarse lattice of pixels to a fine one: each square's centre, then its edges' middles."""
    top, bottom, left, right = box
    gap = _COARSEST
    while gap:
        for odd_axes in (0, 2, 1):
            for row in range(top, bottom, gap):
                for column in range(left, right, gap):
                    odd = (row & gap > 0) + (column & gap > 0)
                    if odd != odd_axes or (odd == 0 and gap < _COARSEST):
                        continue
                    pixel, other = row * picture.width + column, -1
                    inside = top + gap <= row < bottom - gap and left + gap <= column < right - gap
                    if share and odd and inside and gap <= picture.spread:
                        other = _look_alike(picture, pixel, gap, gap * (odd - 1), ends)
                    if other < 0:
                        other = _climb(picture, pixel, limit, share, window, memory, ends)
                    for c in range(ends.shape[1]):
                        ends[pixel, c] = ends[other, c]
        gap //= 2


def climb_pixels(
    colours: Tensor, spread: float, share: bool, limit: int, done: Callable[[int], object]
) -> Tensor:
    """See ``torch_pixels.climb_pixels``."""
    picture, (height, width, _) = lay_out(as_array(colours), spread), colours.shape
    channels = len(picture.strips)
    ends = np.empty((height * width, channels), np.float32)
    boxes = [
        (top, min(top + _TILE, height), left, min(left + _TILE, width))
        for top in range(0, height, _TILE)
        for left in range(0, width, _TILE)
    ]

    # Touching fresh memory is slow, so a finished tile hands its largest block on.
    spare: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()

    def run(first: int, last: int) -> None:
        try:
            models = spare.get_nowait()
        except queue.Empty:
            models = np.empty(_MODEL_SLOTS * _MODELS_IN_A_SLOT * _MODEL)
        for box in boxes[first:last]:
            memory = _Memory(
                np.zeros(channels + 2),
                np.zeros(channels + 2),
                np.zeros(_PATH_SLOTS, np.int64),
                np.zeros(_PATH_SLOTS, np.int32),
                models,
                np.zeros(_MODEL_SLOTS, np.int32),
            )
            _climb_tile(picture, box, limit, share, new_window(picture), memory, ends)
            done((box[1] - box[0]) * (box[3] - box[2]))
        spare.put(models)

    run_in_chunks(run, len(boxes), height * width * (picture.reach + 8) ** 2 * channels * 4e-10)
    return torch.from_numpy(ends).reshape(height, width, -1)[..., : colours.shape[2]]


def rehearse(dtype: torch.dtype) -> None:
    climb_pixels(torch.zeros(1, 1, 1), 1.0, True, 1, lambda _: None)
