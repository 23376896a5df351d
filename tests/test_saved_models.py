"""Files, checkpoints and pickles written by each release open whole, and answer as they did then."""

import pickle

import numpy as np
import pytest
import torch
from fixtures.saved_models import FOLDER, POINTS, WEIGHTS, answers

import torchdensity as td

SAVED = sorted(FOLDER.glob("version_*/saved/*.safetensors"))


def _from_checkpoint(path):
    saved = td.load(path)
    trainable = {"trainable": True} if getattr(saved, "trainable", False) else {}
    model = type(saved)(**trainable)
    model.load_state_dict(torch.load(path.with_suffix(".pt")))
    return model


OPENERS = {
    "file": td.load,
    "checkpoint": _from_checkpoint,
    "pickle": lambda path: pickle.loads(path.with_suffix(".pickle").read_bytes()),
    "pickled again": lambda path: pickle.loads(pickle.dumps(OPENERS["pickle"](path))),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", OPENERS)
@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_saved_model_gives_the_answers_of_its_release(path, way):
    recorded = np.load(path.parent / "answers.npz")
    said = answers(path.stem, OPENERS[way](path))
    for key in (key for key in recorded if key.startswith(f"{path.stem}.")):
        if recorded[key].dtype.kind == "f":
            np.testing.assert_allclose(said[key], recorded[key], rtol=1e-6, atol=1e-6, err_msg=key)
        else:
            np.testing.assert_array_equal(said[key], recorded[key], err_msg=key)


@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("version_*/saved/unfitted-*.pickle")), ids=lambda path: path.stem
)
def test_a_model_pickled_before_fitting_can_be_fitted(path):
    model = pickle.loads(path.read_bytes())
    model.fit(POINTS, WEIGHTS.round())
    given = (WEIGHTS, POINTS) if isinstance(model, td.ConditionalKernelDensity) else (POINTS,)
    assert model(*given).isfinite().any()
