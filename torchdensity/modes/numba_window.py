"""The mean-shift step at one point of an image, and how it changes nearby.

The pixel grid already says who is near, so there is no search. An image is stored in strips of
STRIP columns, as (channels, strips, rows, STRIP), in bandwidths.
"""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from torchdensity._engine.numba.lanes import (
    Traced,
    lane_sum,
    lanewise,
    load_some,
    pointer,
    store,
    xp,
)
from torchdensity._engine.numba.tree import aligned
from torchdensity._runtime.compiling import Jit, inner

STRIP = 16
# Several rows at once hide the exponential's latency.
_ROWS = 4
_BLOCK = _ROWS * STRIP
# Pixels beyond this many bandwidths would move a step by a tenth of the stopping tolerance.
_REACH = 4.0
_LOG2_KERNEL = -0.5 / math.log(2)


class Picture(NamedTuple):
    strips: np.ndarray
    height: int
    width: int
    spread: float  # the position bandwidth, in pixels
    reach: float  # in pixels


class Window(NamedTuple):
    """One thread's working space."""

    step: np.ndarray  # (C + 2,): along the colours, down and across
    covariance: np.ndarray  # (5, 5), under the kernel's weights; only for three channels
    colour: np.ndarray
    columns: np.ndarray  # each lane's column in its strip
    down: np.ndarray  # (rows, STRIP): offsets from the point
    weights: np.ndarray  # (rows, STRIP)


def lay_out(colours: np.ndarray, spread: float) -> Picture:
    """Fewer than three channels are made up to three; padding has a colour far from all others."""
    height, width, channels = colours.shape
    shape = (max(channels, 3), height + _ROWS, -(-width // STRIP) * STRIP)
    padded = np.zeros(shape, np.float32)
    padded[:channels, :height, :width] = colours.transpose(2, 0, 1)
    padded[0, height:] = padded[0, :, width:] = 2 * abs(padded[0].max()) + 100
    strips = aligned((shape[0], shape[2] // STRIP, shape[1], STRIP), np.float32)
    strips[...] = padded.reshape(*shape[:2], -1, STRIP).swapaxes(1, 2)
    return Picture(strips, height, width, spread, float(min(_REACH * spread + 0.5, height + width)))


def new_window(picture: Picture) -> Window:
    channels, rows = len(picture.strips), int(2 * picture.reach) + 2 * _ROWS
    space = np.empty((2 * rows + 1) * STRIP, np.float32)
    down, weights = space[-space.ctypes.data % 64 // 4 :][: 2 * rows * STRIP].reshape(2, -1)
    columns = np.arange(_BLOCK, dtype=np.float32) % STRIP
    colour = np.empty(channels, np.float32)
    return Window(np.empty(channels + 2), np.zeros((5, 5)), colour, columns, down, weights)


@lanewise
def _kernel(r2: Traced) -> Traced:
    """exp(-r2 / 2) to 1e-4, in half the operations of the full exponential."""
    x, rounder, word = xp.maximum(r2 * _LOG2_KERNEL, -64.0), 1.5 * 2.0**23, ir.IntType(32)
    rounded = x + rounder
    rest = x - (rounded - rounder)
    series = ((rest * 0.05517167 + 0.24261113) * rest + 0.69326099) * rest + 0.99992807
    power = rounded.cast(word)
    return power.emit("add", power.emit("shl", power, 23), series.cast(word)).cast(ir.FloatType())


@inner
def measure(picture: Jit, point: Jit, window: Jit) -> None:
    """Fill in the window's step and covariance, at a point (C + 2,) in bandwidths."""
    strips, reach, per_pixel = picture.strips, picture.reach, 1 / picture.spread
    channels, plane = len(strips), strips.shape[1] * strips.shape[2] * STRIP
    y, x = point[channels] * picture.spread, point[channels + 1] * picture.spread
    step, colour, columns = window.step, window.colour, pointer(window.columns, 0)
    for c in range(channels):
        colour[c], step[c] = point[c], 0.0
    total = zero = load_some(columns, 0, STRIP) * 0.0
    su = sv = sw = sy = sx = uu = uv = uw = uy = ux = zero
    vv = vw = vy = vx = ww = wy = wx = yy = yx = xx = zero
    highest, weights = max(0, int(y - reach + 1)), pointer(window.weights, 0)
    for row in range(highest, min(picture.height, int(y + reach) + 1) + _ROWS):
        store(pointer(window.down, 0), (row - highest) * STRIP, zero + (row - y) * per_pixel)

    first, last = max(0, int(x - reach + 1)), min(picture.width - 1, int(x + reach))
    for strip in range(first // STRIP, last // STRIP + 1):
        left = strip * STRIP - x
        gap = max(max(left, 1 - STRIP - left), 0.0)
        half = math.sqrt(max(reach * reach - gap * gap, 0.0))
        top = max(highest, int(y - half + 1))
        size = (min(picture.height, int(y + half) + 1) - top) * STRIP
        pixels = pointer(strips, (strip * strips.shape[2] + top) * STRIP)
        down = pointer(window.down, (top - highest) * STRIP)
        sideways = (load_some(columns, 0, _BLOCK) + left) * per_pixel
        for at in range(0, size, _BLOCK):
            offset = load_some(down, at, _BLOCK)
            r2 = sideways * sideways + offset * offset
            for c in range(channels):
                offset = load_some(pixels, c * plane + at, _BLOCK) - colour[c]
                r2 += offset * offset
            store(weights, at, _kernel(r2))

        # Along a lane the offset across is constant, so its moments wait for the strip's end.
        mass = mu = mv = mw = my = zero
        red, green, blue = colour[0], colour[1], colour[2]
        for at in range(0, size, STRIP):
            k, dy = load_some(weights, at, STRIP), load_some(down, at, STRIP)
            u = load_some(pixels, at, STRIP) - red
            v = load_some(pixels, plane + at, STRIP) - green
            w = load_some(pixels, 2 * plane + at, STRIP) - blue
            ku, kv, kw, ky = k * u, k * v, k * w, k * dy
            mass, mu, mv, mw, my = mass + k, mu + ku, mv + kv, mw + kw, my + ky
            uu, uv, uw, uy = uu + ku * u, uv + ku * v, uw + ku * w, uy + ku * dy
            vv, vw, vy = vv + kv * v, vw + kv * w, vy + kv * dy
            ww, wy, yy = ww + kw * w, wy + kw * dy, yy + ky * dy
        dx = (load_some(columns, 0, STRIP) + left) * per_pixel
        total, su, sv, sw, sy, sx = total + mass, su + mu, sv + mv, sw + mw, sy + my, sx + mass * dx
        ux, vx, wx, yx = ux + mu * dx, vx + mv * dx, wx + mw * dx, yx + my * dx
        xx += mass * dx * dx
        for c in range(3, channels):
            mu = zero
            for at in range(0, size, STRIP):
                u = load_some(pixels, c * plane + at, STRIP) - colour[c]
                mu += load_some(weights, at, STRIP) * u
            step[c] += lane_sum(mu)

    step[0], step[1], step[2] = lane_sum(su), lane_sum(sv), lane_sum(sw)
    step[channels], step[channels + 1] = lane_sum(sy), lane_sum(sx)
    share, moments = 1 / lane_sum(total), window.covariance
    for d in range(channels + 2):
        step[d] *= share
    moments[0, 0], moments[0, 1], moments[0, 2] = lane_sum(uu), lane_sum(uv), lane_sum(uw)
    moments[0, 3], moments[0, 4], moments[1, 1] = lane_sum(uy), lane_sum(ux), lane_sum(vv)
    moments[1, 2], moments[1, 3], moments[1, 4] = lane_sum(vw), lane_sum(vy), lane_sum(vx)
    moments[2, 2], moments[2, 3], moments[2, 4] = lane_sum(ww), lane_sum(wy), lane_sum(wx)
    moments[3, 3], moments[3, 4], moments[4, 4] = lane_sum(yy), lane_sum(yx), lane_sum(xx)
    for i in range(5):
        for j in range(i, 5):
            moments[i, j] = moments[j, i] = moments[i, j] * share - step[i] * step[j]
    for c in range(channels):
        step[c] += colour[c] - point[c]
