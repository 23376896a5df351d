"""Sparing a crowd of seeds from climbing the same hill one by one.

The seeds climb in ever larger random waves, and those that went before are witnesses. After a few
set numbers of steps, a seed is compared with where the witnesses were after just as many. If those
nearest to it all went on to one mode, so will it. Since the order is random, a seed is no likelier
than a witness to be the odd one out, in any dimension. Seeds near a border, or far from the rest,
climb on, and become witnesses where they are most needed.
"""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity.modes.climbing import climb
from torchdensity.modes.landscape import Climb, Landscape
from torchdensity.modes.merging import closest, suppress
from torchdensity.modes.search import SAME_END, Reached, climb_in_full, finish, joined

_FIRST_WAVE = 1024
_GROWTH = 4
_JURY = 12
_FARTHEST_WITNESS = 2.0  # in bandwidths
_LONGEST_LEG = 32
_NEVER = 2**31


def shuffled(count: int, device: torch.device) -> Tensor:
    """The same random order at every call, on every device."""
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randperm(count, generator=generator, device="cpu").to(device)


def _legs(limit: int, on_cpu: bool) -> Iterator[int]:
    """The steps between comparisons. On an accelerator, each comparison stalls the host."""
    taken = 0
    while taken < limit:
        leg = min(max(taken, 1 if on_cpu else 16), _LONGEST_LEG, limit - taken)
        yield leg
        taken += leg


class _Witnesses:
    """What is known of the seeds that have climbed so far."""

    def __init__(self, landscape: Landscape, seeds: Tensor) -> None:
        self.landscape, self.dtype = landscape, seeds.dtype
        self.stop_of = torch.zeros(len(seeds), dtype=torch.long, device=seeds.device)
        self.stops: list[Climb] = []
        # The seeds that set out on each leg, with their places; those that stopped, and after which.
        self.setting_out: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self.stopped: list[tuple[Tensor, Tensor, Tensor]] = []
        self.hill_of = self.stop_of[:0]

    def place(self, points: Tensor) -> Tensor:
        return self.landscape.scaled(points).to(self.dtype)

    def verdict(self, leg: int, places: Tensor) -> Tensor:
        """The stop that each place leads to, or -1 if that is in doubt."""
        known = self.setting_out.get(leg, []).copy()
        for rows, ends, last_leg in self.stopped:
            early = (last_leg < leg).nonzero()[:, 0]
            known.append((rows[early], ends[early]))
        rows, theirs = (torch.cat(parts) for parts in zip(*known, strict=True))
        distances, nearest = Index(theirs[None], checked=True).nearest(places, _JURY)
        hills = self.hill_of[self.stop_of[rows]][nearest]
        least, most = hills.aminmax(dim=1)
        return least.masked_fill_((least != most) | (distances[:, -1] > _FARTHEST_WITNESS), -1)

    def add(self, rows: Tensor, climbed: Climb, last_leg: Tensor) -> None:
        stops, stop_of = finish(self.landscape, climbed)
        self.stop_of[rows] = stop_of + len(self.hill_of)
        self.stops.append(stops)
        self.stopped.append((rows, self.place(climbed.ends), last_leg))
        everything = joined(self.stops)
        good = everything.usable.nonzero()[:, 0]
        self.hill_of = torch.full_like(everything.settled, -1, dtype=torch.long)
        if len(good):
            scaled = self.landscape.scaled(everything.ends[good])
            summits = suppress(scaled, SAME_END)
            self.hill_of[good] = good[summits][closest(scaled, scaled[summits])[1]]


def _climb_wave(
    witnesses: _Witnesses, rows: Tensor, seeds: Tensor, done: Callable[[int], object]
) -> None:
    landscape, count = witnesses.landscape, len(rows)
    ends, strength = seeds.clone(), seeds.new_empty(count, dtype=landscape.wide)
    settled, last_leg = torch.zeros_like(rows, dtype=torch.bool), torch.full_like(rows, _NEVER)
    verdicts, active = torch.full_like(rows, -1), torch.arange(count, device=rows.device)
    here, going, taken, setting_out = seeds, ~settled, 0, []
    for leg, steps in enumerate(_legs(landscape.limit, seeds.is_cpu)):
        places = witnesses.place(here)
        if witnesses.stops:
            verdicts[active] = verdict = witnesses.verdict(leg, places).masked_fill_(~going, -1)
            going &= verdict < 0
        rest = going.nonzero()[:, 0]
        done(len(active) - len(rest))
        if not len(rest):
            break
        active = active[rest]
        setting_out.append((rows[active], places[rest]))
        here, height, stopped, took = climb(landscape, here[rest], steps)
        ends[active], strength[active], settled[active] = here, height, stopped
        last_leg[active], going, taken = leg, ~stopped, taken + took
    witnesses.stop_of[rows] = verdicts
    for leg, part in enumerate(setting_out):
        witnesses.setting_out.setdefault(leg, []).append(part)
    if len(own := (verdicts < 0).nonzero()[:, 0]):
        witnesses.add(
            rows[own], Climb(ends[own], strength[own], settled[own], taken), last_leg[own]
        )


def reach(
    landscape: Landscape,
    seeds: Tensor,
    share: bool = True,
    done: Callable[[int], object] = lambda count: None,
) -> Reached:
    """Where each seed ends. ``done`` hears how many more have finished.

    The flat window never shares: its modes are whichever stops win, so every stop must be found.
    """
    if not share or landscape.flat or len(seeds) < 2 * _FIRST_WAVE:
        return climb_in_full(landscape, seeds, done)
    sizes = (_FIRST_WAVE * _GROWTH**wave for wave in itertools.count())
    cuts = list(itertools.takewhile(lambda size: 1.5 * size < len(seeds), sizes))
    witnesses = _Witnesses(landscape, seeds)
    for rows in shuffled(len(seeds), seeds.device).tensor_split(cuts):
        _climb_wave(witnesses, rows, seeds[rows], done)
    return Reached(joined(witnesses.stops), witnesses.stop_of)
