"""``bandwidth="auto"``: choosing the kernels' shapes, widths and centres by held-out score."""

from torchdensity._selection.auto.building import build as build
from torchdensity._selection.auto.calibration import held_out_scores as held_out_scores
from torchdensity._selection.auto.calibration import (
    held_out_scores_of_rule as held_out_scores_of_rule,
)
from torchdensity._selection.auto.choice import Choice as Choice
from torchdensity._selection.auto.choice import summary as summary
from torchdensity._selection.auto.choosing import SAMPLE_ROWS as SAMPLE_ROWS
from torchdensity._selection.auto.choosing import choose as choose
from torchdensity._selection.auto.choosing import choose_warp as choose_warp
