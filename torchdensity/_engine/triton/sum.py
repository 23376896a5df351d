"""Launching the Triton kernel sum."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from torchdensity._engine.columns import Moments, column_count
from torchdensity._engine.problem import Problem, Trust, empty_unit, safe_range
from torchdensity._engine.tiles import Schedule, TileShape, with_pruning
from torchdensity._engine.triton import layout
from torchdensity._engine.triton.formulas import profile
from torchdensity._engine.triton.layout import (
    PRODUCT_DIMENSIONS,
    PRODUCT_ROUNDOFF,
    Launch,
    as_constants,
    centre_groups,
    coordinates,
    on_device_of,
    padded,
    programs_wanted,
)
from torchdensity._engine.triton.rows import merged
from torchdensity._engine.triton.sum_kernel import (
    CENTRED,
    DIFFERENCES,
    PRODUCT,
    sum_kernel,
)
from torchdensity._kernels.formulas import GAUSSIAN

# The first of each list is used; scripts/gpu_check times them all.
LAUNCHES = {
    "centred": [Launch(512, 32, 4, 1), Launch(512, 16, 4, 1), Launch(256, 16, 4, 1)],
    "differences": [Launch(128, 16, 4, 1), Launch(128, 8, 4, 1), Launch(256, 8, 4, 1)],
    "float64": [Launch(128, 4, 4, 1), Launch(128, 8, 4, 1)],
    "short product": [Launch(64, 128, 4, 2), Launch(128, 128, 8, 1), Launch(128, 64, 8, 1)],
    "long product": [Launch(128, 64, 8, 1), Launch(128, 64, 8, 2), Launch(128, 32, 8, 2)],
    "loaded product": [Launch(64, 16, 4, 1), Launch(64, 32, 4, 1), Launch(128, 32, 8, 1)],
}


class Spec(NamedTuple):
    """Everything that a variant of the kernel is compiled for."""

    exponent: Any
    shape: Any
    slope: Any
    source: str
    gaussian: bool
    compact: bool
    max_norm: bool
    edge: float
    dim: int
    padded_dim: int
    point_axis: int  # 0 gives each thread whole queries; tensor cores want the points along 1
    axes: int
    method: int
    narrow: float
    share: float
    slack: float
    floor: float
    moments: int
    outputs: int
    residual: bool
    stretched: bool
    excluding: bool
    scheduled: bool
    log_prunable_share: float
    empty_unit: float
    rows: int
    columns: int
    group: int


def family(problem: Problem) -> str:
    """Which loop serves a problem, as a key of ``LAUNCHES``."""
    dim, kernel = problem.shape[3], problem.kernel
    if problem.dtype != torch.float32:
        return "float64"
    plain = kernel is GAUSSIAN and not problem.moments and not problem.stretched
    if dim < PRODUCT_DIMENSIONS:
        # Few queries would fill neither the larger block, nor repay centring the points.
        many = problem.shape[1] > LAUNCHES["differences"][0].rows
        return "centred" if plain and many and problem.points.residual is None else "differences"
    if kernel.compact or not layout.card(problem.scale).multiplies_tf32:
        return "differences"
    if not plain or problem.points.residual is not None:
        return "loaded product"
    return "short product" if dim <= 16 and problem.points.ids is None else "long product"


def _launch_for(problem: Problem) -> Launch:
    launch = LAUNCHES[loop := family(problem)][0]
    return launch.for_products_on(layout.card(problem.scale)) if "product" in loop else launch


def plan(problem: Problem, schedule: Schedule | None) -> tuple[int, list[Any], Launch]:
    """The number of programs, the kernel's arguments, and how to launch it."""
    batch, count, points, dim = problem.shape
    kernel, queries, cloud, scale = problem.kernel, problem.queries, problem.points, problem.scale
    loop = family(problem)
    method = (PRODUCT if "product" in loop else CENTRED if loop == "centred" else DIFFERENCES).value
    launch = _launch_for(problem)
    trust = (method == PRODUCT.value and problem.trust(PRODUCT_ROUNDOFF)) or Trust(0.0, 0.0, 0.0)
    group = layout.group_size(points, schedule)
    axes = 16 if dim <= 16 or loop == "loaded product" else 32
    spec = Spec(
        *profile(kernel, problem.dtype),
        dim=dim,
        padded_dim=triton.cdiv(dim, axes) * axes if method == PRODUCT.value else 0,
        point_axis=int(method == PRODUCT.value),
        axes=axes,
        method=method,
        narrow=safe_range(problem.tolerance, problem.dtype) ** 2
        if method == CENTRED.value
        else 0.0,
        share=trust.share,
        slack=0.0 if problem.moments else trust.slack,
        floor=max(trust.floor, -1.0),
        moments=int(problem.moments),
        outputs=column_count(problem.moments, dim),
        residual=cloud.residual is not None,
        stretched=problem.stretched,
        excluding=cloud.ids is not None,
        scheduled=schedule is not None,
        log_prunable_share=math.log(problem.prunable_share) if schedule else 0.0,
        empty_unit=empty_unit(problem.dtype),
        rows=launch.rows,
        columns=launch.columns,
        group=group,
    )

    def per_point(values: Tensor | None, size: int, multiple: int, needed: bool) -> Tensor:
        if not needed:
            return scale
        return padded(scale.new_ones(batch, size) if values is None else values, multiple)

    key = f"triton {spec.group, loop, spec.stretched, spec.moments > 0}"
    if key not in cloud.layouts:
        x, residual = coordinates(cloud, group)
        log_weight = scale.new_full((batch, x.shape[2]), -math.inf)
        if cloud.log_weight is None:
            log_weight[:, :points].zero_()
        else:
            log_weight[:, :points] = cloud.log_weight * math.log2(math.e)
        grouped = (
            [scale] * 4
            if method == DIFFERENCES.value
            else centre_groups(x, residual, scale, group, spec.padded_dim)
        )
        cloud.layouts[key] = [
            *(x, residual, log_weight),
            per_point(cloud.sign, points, group, spec.moments > 0),
            per_point(cloud.stretch, points, group, spec.stretched),
            layout.padded_ids(cloud, group, scale),
            *grouped,
        ]
    blocks, groups = triton.cdiv(count, launch.rows), triton.cdiv(points, group)
    splits = max(1, min(groups, programs_wanted(scale) // (batch * blocks)))
    new = scale.new_zeros if problem.moments >= Moments.FIRST else scale.new_empty
    arguments = [
        *coordinates(queries, launch.rows),
        per_point(queries.stretch, count, launch.rows, spec.stretched),
        layout.padded_ids(queries, launch.rows, scale),
        *cloud.layouts[key],
        scale,
        *layout.visits(schedule, scale),
        new(batch, splits, spec.outputs, blocks * launch.rows),
        *(blocks, groups, splits, as_constants(spec)),
    ]
    return batch * blocks * splits, arguments, launch


def _launch(problem: Problem, schedule: Schedule | None = None) -> Tensor:
    programs, arguments, launch = plan(problem, schedule)
    with on_device_of(problem.scale):
        sum_kernel[(programs,)](*arguments, **launch.options)
    parts: Tensor = arguments[-5][..., : problem.shape[1]].permute(1, 0, 3, 2)
    return parts[0] if len(parts) == 1 else merged(parts)


def kernel_sum(problem: Problem) -> Tensor:
    shape = TileShape(_launch_for(problem).rows, layout.GROUP, **layout.PRUNING_FROM)
    return with_pruning(problem, shape, _launch, _launch)
