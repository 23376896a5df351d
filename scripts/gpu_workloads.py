"""What scripts/gpu_check times: the targets for an H100, and the launch configurations."""

import functools
import math
import statistics
import time
import traceback
import warnings
from typing import NamedTuple

import torch

import torchdensity as td
from torchdensity._engine.fallback import failures
from torchdensity.functional import kde_log_prob, knn

_CHECKED_ROWS = 64


class Row(NamedTuple):
    job: str
    result: str
    target: str
    verdict: str

    def __str__(self):
        return f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in self)} |"


class Bench(NamedTuple):
    device: torch.device
    tiny: bool

    def points(self, count, dim):
        return torch.randn(24 if self.tiny else count, dim, device=self.device)

    def some(self, cases):
        return cases[:1] if self.tiny else cases

    def timed(self, call):
        """The median seconds of warm calls over about a fifth of a second, and the result."""
        times = []
        result = None if self.tiny else call()
        while not times or (sum(times) < 0.2 and not self.tiny):
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = call()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times), result


def _row(job, target, measure, *arguments):
    """``measure`` gives the result in words, and whether it meets the target."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Triton failed")
            result, met = measure(*arguments)
    except Exception as error:
        traceback.print_exc()
        failures.clear()  # Or the later rows would time the torch back end.
        return Row(job, f"{type(error).__name__}: {str(error)[-200:]}", target, "FAILED")
    return Row(job, result, target, "ok" if met else "**missed**")


def _log_volume(data, width):
    return math.log(len(data)) + data.shape[1] * math.log(width * math.sqrt(2 * math.pi))


def _by_cdist(query, data, width):
    terms = -0.5 * (torch.cdist(query, data) / width).square()
    return terms.logsumexp(1) - _log_volume(data, width)


def _by_broadcasting(query, data, width):
    """For torch.compile to fuse; from 16 dimensions a product serves it better."""
    if data.shape[1] < 16:
        r2 = (query[:, None] - data).square().sum(2)
    else:
        r2 = query.square().sum(1)[:, None] + data.square().sum(1) - 2 * query @ data.T
    return (r2 * (-0.5 / width**2)).logsumexp(1) - _log_volume(data, width)


def _by_attention(query, data, width):
    """Fused attention's own log sum, with the points' norms as one more axis."""
    padding = -(data.shape[1] + 1) % 8
    q = torch.cat([query / width, torch.ones_like(query[:, :1])], 1)
    x = torch.cat([data / width, -0.5 * (data / width).square().sum(1, keepdim=True)], 1)
    q, x = (torch.nn.functional.pad(t, (0, padding))[None, None] for t in (q, x))
    sums = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, x, x[..., :8].contiguous(), None, True, scale=1.0
    )[1]
    own = 0.5 * (query / width).square().sum(1)
    return sums[0, 0, : len(query)] - own - _log_volume(data, width)


def _check(scores, query, data, width):
    expected = _by_cdist(query[:_CHECKED_ROWS].detach().double(), data.detach().double(), width)
    error = (scores[:_CHECKED_ROWS].detach() - expected).abs()
    if not (error <= 1e-4 + 1e-5 * expected.abs()).all():
        raise ArithmeticError(f"off by {float(error.max()):.2g} from float64")


def _dense_rate(bench, dim, least):
    # So wide a kernel leaves nothing to skip, and a batch of two keeps off the lattice.
    query, data = bench.points(2**17, dim), bench.points(2**17, dim)
    both = [points.expand(2, -1, -1) for points in (query, data)]
    seconds, scores = bench.timed(lambda: kde_log_prob(*both, 20.0))
    _check(scores[0], query, data, 20.0)
    rate = 2 * len(query) * len(data) / seconds
    return f"{rate:.2e} pairs/s", rate >= least


def dense(bench):
    for dim, least in bench.some([(3, 2.5e12), (16, 1.5e12), (64, 0.6e12)]):
        yield _row(
            f"dense scoring, D = {dim}", f"{least:.1e} pairs/s", _dense_rate, bench, dim, least
        )


def _with_gradients(score, query, data, width):
    inputs = [points.detach().requires_grad_() for points in (query, data)]
    scores = score(*inputs, width)
    torch.autograd.grad(scores.sum(), inputs)
    return scores.detach()


def _in_chunks(run, query, *rest):
    return torch.cat([run(chunk, *rest) for chunk in query.split(4096)])


def _against(bench, ours, others, least):
    """Beside the fastest of the ``others``; any that cannot run here is named."""
    seconds, times, absent = bench.timed(ours)[0], {}, ""
    for name, other in others.items():
        try:
            times[name] = bench.timed(other)[0]
        except Exception as error:
            absent += f"; {name} did not run ({type(error).__name__})"
    ratios = "".join(f"; {theirs / seconds:.1f}x {name}" for name, theirs in times.items())
    met = not absent and min(times.values()) >= least * seconds
    return f"{seconds * 1e3:.3g} ms{ratios}{absent}", met


def _step(bench, count):
    given = bench.points(count, 8), bench.points(count, 8), 1.0
    ours, theirs = (
        functools.partial(_with_gradients, f, *given) for f in (kde_log_prob, _by_cdist)
    )
    _check(ours(), *given)
    return _against(bench, ours, {"cdist": theirs}, 1)


def training(bench):
    for count in bench.some([256, 1024, 4096]):
        yield _row(f"a training step, batch {count}, D = 8", "1x cdist", _step, bench, count)


def _job(bench, job, dim, fused):
    given = query, data, _ = bench.points(2**16, dim), bench.points(2**16, dim), dim**0.5 / 4
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, dynamic=False, disable=bench.tiny)
    if job == "10 neighbours":

        def search(chunk):
            return torch.cdist(chunk, data).topk(10, largest=False).values

        distances = (ours := lambda: knn(query, data, 10)[0])()[:_CHECKED_ROWS]
        expected = torch.cdist(query[:_CHECKED_ROWS].double(), data.double()).topk(
            10, largest=False
        )
        torch.testing.assert_close(distances, expected.values.float(), atol=0, rtol=1e-4)
        peer = compiled(search) if fused else search
        others = {"torch.compile" if fused else "cdist": lambda: _in_chunks(peer, query)}
        return _against(bench, ours, others, 2 if fused else 10)

    def call(score, chunked=True):
        run = score if job == "scoring" else functools.partial(_with_gradients, score)
        return functools.partial(_in_chunks, run, *given) if chunked else lambda: run(*given)

    _check((ours := call(kde_log_prob, False))(), *given)
    if not fused:
        return _against(bench, ours, {"cdist": call(_by_cdist)}, 10)
    others = {"torch.compile": call(compiled(_by_broadcasting))}
    if job == "scoring":  # Attention's log sum has no gradient.
        others["attention"] = call(_by_attention, False)
    return _against(bench, ours, others, 2)


def peers(bench):
    """The slow compilations of torch.compile come last."""
    for fused, target in ((False, "10x chunked cdist"), (True, "2x the best fused peer")):
        for dim in bench.some([2, 16, 256] if fused else [2, 16, 64, 256]):
            for job in ("scoring", "forward + backward", "10 neighbours"):
                yield _row(
                    f"{job}, 65,536 x 65,536, D = {dim}", target, _job, bench, job, dim, fused
                )


def _million(bench):
    query, data = bench.points(10**6, 2), bench.points(10**6, 2)
    seconds, scores = bench.timed(lambda: td.KernelDensity(0.1).fit(data).score_samples(query))
    _check(scores, query, data, 0.1)
    return f"{seconds * 1e3:.3g} ms", seconds < 0.02


def _loo(bench):
    data = bench.points(100_000, 1 if bench.tiny else 8)
    seconds, model = bench.timed(lambda: td.KernelDensity("loo").fit(data))
    return f"{seconds:.3g} s; bandwidth {float(model.bandwidth_.mean()):.3f}", seconds < 1


def _mean_shift(bench):
    """Colour and position, in bandwidths, of a picture of sixteen noisy squares."""
    side = 4 if bench.tiny else 512
    places = torch.cartesian_prod(*[torch.arange(side, device=bench.device)] * 2)
    square = places[:, 0] * 4 // side * 4 + places[:, 1] * 4 // side
    colours = 12 * torch.rand(16, 3, device=bench.device)[square]
    pixels = torch.cat([colours + torch.randn_like(colours) / 2, places * (16 / side)], 1)
    seconds, model = bench.timed(lambda: td.MeanShift(1.0).fit(pixels))
    return f"{seconds:.3g} s; {len(model.cluster_centers_)} modes", seconds < 1


def fits(bench):
    yield _row("fit + score, 1,000,000 x 1,000,000, D = 2", "20 ms", _million, bench)
    yield _row('"loo" on 100,000 x 8', "1 s", _loo, bench)
    yield _row("mean shift of a 512 x 512 image", "1 s", _mean_shift, bench)


def _family_rate(bench, family):
    dim = {"short product": 16}.get(family, 64 if "product" in family else 4)
    data = bench.points(2**16, dim).to(torch.float64 if family == "float64" else torch.float32)
    query = (data + 0.1).requires_grad_(family in ("differences", "loaded product"))
    run, setting = (knn, 10) if family.startswith("nearest") else (kde_log_prob, 20.0)
    return f"{len(data) ** 2 / bench.timed(lambda: run(query, data, setting))[0]:.2e} pairs/s", True


def launches(bench):
    """Each candidate's rate, as (rows, columns, warps, stages). The first is the one in use."""
    from torchdensity._engine.triton import nearest, sum

    for family, candidates in (sum.LAUNCHES | nearest.LAUNCHES).items():
        for _ in bench.some(range(len(candidates))):
            yield _row(f"launch: {family} {tuple(candidates[0])}", "", _family_rate, bench, family)
            candidates.append(candidates.pop(0))
