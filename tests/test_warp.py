"""Column warps: monotone, invertible, and with the slope that they report."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdensity._model.warp import LOGARITHM, Warp


def make(shift, scale, power, centre=0.5):
    return Warp.about(*torch.tensor([[centre], [shift], [scale], [power]], dtype=torch.float64))


@settings(max_examples=30)
@given(st.floats(-5, 5), st.floats(-6, 2), st.sampled_from([LOGARITHM, 0.25, 0.5, 1.0]))
def test_inverse_and_slope_agree_with_forward(shift, log_scale, power):
    warp = make(shift, 10**log_scale, power)
    x = torch.tensor([-1e12, -40, -6, shift, 5.5, 7, 1e3, 1e12], dtype=torch.float64)[:, None]
    z = warp.forward(x.requires_grad_())
    assert (z.diff(dim=0) > 0).all()
    torch.testing.assert_close(warp.inverse(z), x, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(torch.autograd.grad(z.sum(), x)[0].log(), warp.log_slope(x))
    torch.testing.assert_close(warp.enter(x.detach()), (z, warp.log_slope(x)[:, 0]))


def test_the_lowest_power_is_a_logarithm_with_slope_one_at_the_centre():
    x = torch.tensor([[0.5], [2.0], [30.0]], dtype=torch.float64)
    torch.testing.assert_close(
        make(0, 1e-3, LOGARITHM, 2).forward(x), 2 * (x / 2).log(), rtol=1e-4, atol=1e-9
    )


@pytest.mark.parametrize("power", [LOGARITHM, 1.0])
def test_infinite_walls_stay_infinite(power):
    ends = torch.tensor([[-math.inf], [math.inf]], dtype=torch.float64)
    assert torch.equal(make(1, 2, power).forward(ends), ends)
