"""Saving and loading: the same answers afterwards, old files, and files that are not models."""

import json
import math
import os
import pickle
import stat

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from brute_force import assert_meets_contract, log_density
from fixtures import saved_models
from fixtures.estimators import KINDS
from fixtures.make_models import DIRECTIONS, LABELS, MODELS, POINTS, WEIGHTS
from hypothesis import given
from hypothesis import strategies as st

import torchdensity as td
from torchdensity import serialization
from torchdensity.serialization import ModelFileError, load, save

QUERIES = np.array([[0.25, 0.5], [6.0, 6.5], [1.0, 3.0]])
DISTANCES = np.linalg.norm(QUERIES[:, None] - POINTS, axis=2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def saved(path):
    save(MODELS["KernelDensity"](), path)
    return path


def check_known_answers(model):
    name = type(model).__name__
    if name == "SphericalKernelDensity":
        # Von Mises-Fisher on the sphere, with concentration 1 / 0.5^2.
        expected = np.exp(4 * DIRECTIONS @ DIRECTIONS.T).mean(1) / (math.pi * math.sinh(4))
        np.testing.assert_allclose(model.score_samples(DIRECTIONS), np.log(expected), atol=1e-10)
        return
    assert list(model.feature_names_in_) == ["x", "y"]
    table = pd.DataFrame({"y": QUERIES[:, 1], "note": "text", "x": QUERIES[:, 0]})
    if name == "MeanShift":
        centres = model.cluster_centers_[model.predict(table)]
        low, high = POINTS[:3].mean(0), POINTS[3:].mean(0)
        np.testing.assert_allclose(centres, [low, high, low], atol=1e-6)
    elif name.endswith("Classifier"):
        nearest = DISTANCES.argsort(1).argsort(1) < 5
        votes = nearest if name == "KNeighborsClassifier" else np.exp(-(DISTANCES**2) / 18)
        high = votes[:, LABELS == "high"].sum(1) / votes.sum(1)
        np.testing.assert_allclose(model.predict_proba(table), np.c_[high, 1 - high], atol=1e-9)
        assert list(model.predict(table)) == ["low", "high", "low"]
    else:
        expected = {
            "KernelDensity": log_density(QUERIES, POINTS, [0.5, 2.0], weights=WEIGHTS)[0].exp(),
            "HistogramDensity": [3 / (7 * 8), 4 / (7 * 24), 0],
            "KNeighborsDensity": 2 / (7 * math.pi * np.sort(DISTANCES)[:, 1] ** 2),
        }[name]
        np.testing.assert_allclose(np.exp(model.score_samples(table)), expected, rtol=1e-9)


@pytest.mark.filterwarnings("ignore")
def test_every_estimator_has_a_fixture_that_every_way_of_saving_keeps(path):
    kinds = set()
    for name, fit in saved_models.MODELS.items():
        save(model := fit(), path)
        kinds.add(type(model))
        copies = load(path), pickle.loads(pickle.dumps(model))
        expected = saved_models.answers(name, model)
        for twin in copies:
            for key, values in saved_models.answers(name, twin).items():
                if values.dtype.kind == "f":
                    np.testing.assert_allclose(values, expected[key], atol=1e-12, err_msg=key)
                else:
                    np.testing.assert_array_equal(values, expected[key], err_msg=key)
    assert kinds == set(KINDS)


@pytest.mark.parametrize("name", MODELS)
def test_version_1_files_still_load(name):
    model = load(saved_models.FOLDER / "version_1" / f"{name}.safetensors")
    assert type(model) is getattr(td, name)
    check_known_answers(model)


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(name, path):
    model = MODELS[name]()
    save(model, str(path))
    loaded = load(str(path))
    # The loaded model must not lean on the file.
    path.write_bytes(b"")
    check_known_answers(loaded)
    assert loaded.get_params() == model.get_params()


@given(
    dim=st.integers(1, 4),
    kernel=st.sampled_from(["gaussian", "epanechnikov", "exponential"]),
    kind=st.sampled_from(["scalar", "diagonal", "full"]),
    precision=st.sampled_from([torch.float32, torch.float64]),
    trainable=st.booleans(),
)
def test_any_kernel_density_scores_the_same(path, dim, kernel, kind, precision, trainable):
    data, queries = torch.randn(2, 30, dim, dtype=precision)
    weights = torch.rand(30, dtype=precision)
    model = td.KernelDensity("scott", kernel, kind, trainable).fit(data, sample_weight=weights)
    if trainable:
        model.log_stretch.data += 0.25
    save(model, path)
    loaded = load(path)
    assert torch.equal(loaded(queries), model(queries))
    assert loaded(queries).requires_grad == trainable


def test_any_device(backend, path):
    data, queries = torch.randn(2, 20, 2)
    save(td.KernelDensity(0.5).fit(data), path)
    assert load(path).data_.device.type == "cpu"
    assert_meets_contract(load(path, data.device)(queries), queries, data, 0.5)


def test_code_is_not_saved_but_can_be_supplied(path):
    def bell(r):
        return torch.exp(-r * r / 2)

    save(td.KernelDensity(1.0, bell).fit([0.0, 1.0, 3.0]), path)
    with pytest.raises(ModelFileError, match=r"into=KernelDensity\(kernel="):
        load(path)
    loaded = load(path, into=td.KernelDensity(kernel=bell))
    assert loaded.score([2.0]) == pytest.approx(-1.718635, abs=1e-6)


def test_a_subclass_loads_into_an_instance(path):
    class Mine(td.KernelDensity):
        pass

    save(Mine(1.0).fit([0.0, 1.0, 3.0]), path)
    with pytest.raises(ModelFileError, match="no estimator 'Mine'"):
        load(path)
    assert load(path, into=Mine()).score([2.0]) == pytest.approx(-1.718635, abs=1e-6)


def test_every_truncation_is_refused(saved):
    whole = saved.read_bytes()
    for length in range(0, len(whole), 13):
        saved.write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            load(saved)


def test_a_flipped_bit_is_refused(saved):
    whole = bytearray(saved.read_bytes())
    whole[-3] ^= 1
    saved.write_bytes(whole)
    with pytest.raises(ModelFileError, match="checksum"):
        load(saved)


def test_foreign_files_are_refused(path):
    with pytest.raises(FileNotFoundError):
        load(path)
    torch.save({"weight": torch.ones(3)}, path)
    with pytest.raises(ModelFileError, match="not a model file"):
        load(path)
    safetensors.torch.save_file({"weight": torch.ones(3)}, path)
    with pytest.raises(ModelFileError, match="not a torchdensity model"):
        load(path)


def test_a_newer_format_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 99)
        save(MODELS["KernelDensity"](), path)
    with pytest.raises(ModelFileError, match=r"version 99.*upgrade"):
        load(path)


def test_a_newer_argument_is_not_ignored(path):
    model = MODELS["KernelDensity"]()
    model.get_params = lambda deep: {"bandwidth": 1.0, "sharpen": True}
    save(model, path)
    with pytest.raises(ModelFileError, match=r"no argument 'sharpen'.*upgrade"):
        load(path)


def test_plain_safetensors_reads_the_file(saved):
    with safetensors.safe_open(saved, "np") as file:
        assert file.metadata()["format_version"] == "2"
        assert json.loads(file.metadata()["description"])["estimator"] == "KernelDensity"
        assert (file.get_tensor("data") == POINTS).all()


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(saved, monkeypatch, failure):
    def write_half(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(safetensors.torch, "save_file", write_half)
    with pytest.raises(type(failure)):
        save(td.KernelDensity(1.0).fit([0.0]), saved)
    assert os.listdir(saved.parent) == [saved.name]
    check_known_answers(load(saved))


def test_replacing_keeps_links_and_permissions(saved):
    link = saved.with_name("latest")
    link.symlink_to(saved)
    saved.chmod(0o640)
    save(td.KernelDensity(1.0).fit([0.0]), link)
    assert link.is_symlink() and load(saved).n_features_in_ == 1
    assert stat.S_IMODE(saved.stat().st_mode) == 0o640


def test_mistakes_in_saving(path):
    with pytest.raises(td.NotFittedError):
        save(td.KernelDensity(), path)
    with pytest.raises(TypeError, match=r"save\(model, path\)"):
        save(path, td.KernelDensity())
    with pytest.raises(FileNotFoundError, match="does not exist"):
        save(MODELS["KernelDensity"](), path / "inside")
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("labels", [("b", "a"), (True, False)])
def test_priors_match_by_label(tmp_path, labels):
    y = pd.Series([labels[0]] * 8 + [labels[1]] * 2)
    model = td.KNeighborsClassifier(3, priors=y.value_counts(normalize=True)).fit(range(10), y)
    td.save(model, tmp_path / "model")
    for each in (model, td.load(tmp_path / "model")):
        assert each.priors_.tolist() == pytest.approx([0.2, 0.8])


def test_mean_shift_refits_alike_after_loading(tmp_path):
    table = pd.DataFrame(torch.randn(100, 2).numpy() + np.array([0, 9]), columns=["a", "b"])
    lender = td.KernelDensity(0.3, period=[6, None]).fit(table)
    model = td.MeanShift(lender, "biweight", seeds=table[["b", "a"]][:20]).fit(table)
    td.save(model, tmp_path / "model")
    again = td.load(tmp_path / "model").fit(table)
    torch.testing.assert_close(again.cluster_centers_, model.cluster_centers_)


def test_a_trained_bandwidth_outlives_loading_into_a_fixed_model():
    trained, fixed = td.KernelDensity(0.3, trainable=True).fit([0.0, 1.0]), td.KernelDensity()
    trained.log_stretch.data += 1
    fixed.load_state_dict(trained.state_dict())
    assert fixed.partial_fit([2.0]).bandwidth_.item() == pytest.approx(0.3 * np.e)
