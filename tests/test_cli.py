"""The commands: every estimator, options and config files, mistakes and interruptions."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from brute_force import log_density
from fixtures.command import refused, run
from fixtures.make_models import DIRECTIONS, LABELS, POINTS, WEIGHTS

import torchdensity as td
from torchdensity._runtime import loops
from torchdensity.cli.options import ESTIMATORS
from torchdensity.serialization import load

CONFIGS = Path(__file__).parents[1] / "configs" / "cli"
DISTANCES = np.linalg.norm(POINTS[:, None] - POINTS, axis=2)


@pytest.fixture(autouse=True)
def _table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"x": POINTS[:, 0], "y": POINTS[:, 1], "w": WEIGHTS, "kind": LABELS})
    table.to_csv("t.csv", index=False)


def scored(fit_options, score_options=""):
    run(f"fit t.csv --out model {fit_options}")
    run(f"score model t.csv --out s.csv {score_options}")
    return pd.read_csv("s.csv")


def test_every_estimator_is_offered():
    public = {name: getattr(td, name) for name in td.__all__}
    assert set(ESTIMATORS.values()) == {name for name in public if hasattr(public[name], "fit")}


def test_weighted_kernel_density():
    scores = scored("--weight W --bandwidth 0.5,2 --kernel Epanechnikov")
    expected = log_density(POINTS, POINTS, [0.5, 2], "epanechnikov", WEIGHTS)[0]
    np.testing.assert_allclose(scores["log_density"], expected)


def test_one_feature_in_float32():
    scores = scored("--columns y --bandwidth 1 --dtype float32", "--dtype float32")
    assert load("model").data_.dtype == torch.float32
    expected = log_density(POINTS[:, 1:], POINTS[:, 1:], 1.0)[0]
    np.testing.assert_allclose(scores["log_density"], expected, atol=1e-4)


def test_p_values_flag_the_far_row():
    np.save("normal.npy", np.random.default_rng(0).normal(size=(999, 2)))
    np.save("queries.npy", [[0.0, 0.0], [9.0, 9.0]])
    run("fit normal.npy --out model")
    run("score model queries.npy --out s.csv --p-value")
    centre, far = pd.read_csv("s.csv")["p_value"]
    assert centre > 0.8 and far == pytest.approx(1 / 1000)


def test_histogram():
    scores = scored("--columns x,y --estimator histogram --bins 2 --range [[0,8],[0,8]]")
    np.testing.assert_allclose(np.exp(scores["log_density"]), np.repeat([3, 4], [3, 4]) / (7 * 16))
    assert "--p-value needs" in refused("score model t.csv --out s.csv --p-value")


def test_neighbour_density():
    scores = scored("--columns x,y --estimator knn-density --n-neighbors 3")
    expected = 3 / (7 * np.pi * np.sort(DISTANCES)[:, 2] ** 2)
    np.testing.assert_allclose(scores["log_density"], np.log(expected))


def test_spherical():
    pd.DataFrame(DIRECTIONS, columns=list("abc")).to_csv("t.csv", index=False)
    expected = np.exp(DIRECTIONS @ DIRECTIONS.T).mean(1) / (4 * np.pi * np.sinh(1))
    scores = scored("--estimator spherical --bandwidth 1")
    np.testing.assert_allclose(scores["log_density"], np.log(expected))


def test_latitude_and_longitude():
    Path("t.csv").write_text("lon,lat\n179,0\n-179,0\n")
    scores = scored("--estimator spherical --columns lat,lon --degrees true --bandwidth 1")
    expected = (np.e + np.exp(np.cos(np.radians(2)))) / (8 * np.pi * np.sinh(1))
    np.testing.assert_allclose(scores["log_density"], np.log(expected))


def test_kernel_classifier():
    scores = scored("--label kind --weight w --bandwidth 3")
    assert list(scores) == ["class", "probability_high", "probability_low"]
    votes = np.exp(-(DISTANCES**2) / 18) * WEIGHTS
    np.testing.assert_allclose(scores["probability_low"], votes[:, :3].sum(1) / votes.sum(1))
    assert list(scores["class"]) == list(LABELS)


def test_a_tied_vote_goes_to_the_nearer_class_and_gaps_stay_empty():
    Path("t.csv").write_text("x,kind\n0,10\n3,2\n1,NA\n,2\n")
    scores = scored("--label kind --estimator knn-classifier --n-neighbors 2")
    assert list(scores) == ["class", "probability_2", "probability_10"]
    np.testing.assert_array_equal(scores["class"], [10, 2, 10, np.nan])
    np.testing.assert_array_equal(scores["probability_2"], [0.5, 0.5, 0.5, np.nan])


def test_clusters():
    Path("t.csv").write_text("id,x\n1,0\n2,10\n3,\n4,1\n5,11\n6,12\n")
    assert "Found 2 clusters" in run("cluster t.csv --out c.csv --keep id --bandwidth 1")
    # The stronger mode comes first.
    assert Path("c.csv").read_text() == "id,cluster\n1,1\n2,0\n3,\n4,1\n5,0\n6,0\n"
    scores = scored("--estimator mean-shift --columns x --bandwidth 1")
    np.testing.assert_array_equal(scores["cluster"], [1, 0, np.nan, 1, 0, 0])


def test_clusters_of_places_across_the_date_line():
    Path("t.csv").write_text("lat,lon\n0,179.9\n0,-179.9\n0.1,180\n40,10\n40,10.1\n41,14\n")
    line = "cluster t.csv --out c.csv --degrees true --bandwidth '50 km'"
    assert "Found 3 clusters" in run(line)
    assert "Found 2 clusters" in run(line + " --min-cluster-size 2")
    assert pd.read_csv("c.csv")["cluster"].tolist()[:5] == [0, 0, 0, 1, 1]


def test_plot_keeps_names_as_text():
    Path("t.csv").write_text(Path("t.csv").read_text().replace("x,y", r"$\oops$,y", 1))
    run("fit t.csv --out model --weight w")
    run(r"plot model --out p.svg --title '$\frac$'")
    assert r"$\oops$" in Path("p.svg").read_text()
    run("plot model --out p.png")
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    run("fit t.csv --out model")
    run("plot model --out corner.png --dpi 20 --columns w,y")
    run("fit t.csv --out model --label kind")
    assert "has 3" in refused("plot model --out three.png")
    assert not Path("three.png").exists()


def test_flags_win_over_the_config():
    Path("c.toml").write_text(
        '\ufefftable = "t.csv"\nout = "model"\ncolumns = ["y", "x"]\nbandwidth = [1, 2]\n'
        'kernel = "cosine"\nrandom_state = 3\nset = ["rtol=1e-3", "trainable=true"]\n'
    )
    run("fit --config c.toml --kernel linear --set rtol=1e-2 --set random-state=4")
    model = load("model")
    assert list(model.feature_names_in_) == ["y", "x"] and model.bandwidth == [1, 2]
    assert (model.kernel, model.rtol, model.random_state) == ("linear", 1e-2, 4)
    assert model.trainable


@pytest.mark.parametrize(
    "config, message",
    [
        ("bandwith = 1", "unknown key 'bandwith'; did you mean 'bandwidth'"),
        ("[fit]\nbandwidth = 1", "unknown key 'fit'"),
        ("skip-rows = 2.5", "'2.5' is not a valid integer"),
        ("label = [1]", "takes a single value"),
        ("bandwidth = loo", "not TOML"),
    ],
)
def test_bad_configs(config, message):
    Path("c.toml").write_text(config)
    assert message in refused("fit t.csv --out model --config c.toml")


def test_the_example_configs():
    points = np.random.default_rng(0).normal(size=(60, 2)) + np.repeat([[0], [20]], 30, axis=0)
    table = pd.DataFrame(points, columns=["lon", "lat"])
    table.assign(id=range(60), species=np.repeat(["a", "b"], 30)).to_csv("t.csv", index=False)
    run(f"fit t.csv --config {CONFIGS}/fit-density.toml --out model")
    run(f"score model t.csv --config {CONFIGS}/score.toml --out s.csv")
    assert list(pd.read_csv("s.csv")) == ["id", "log_density", "p_value"]
    run(f"fit t.csv --config {CONFIGS}/fit-classifier.toml --out model")
    assert list(load("model").predict(points[[0, -1]])) == ["a", "b"]
    run(f"cluster t.csv --config {CONFIGS}/cluster.toml --bandwidth 3 --out c.csv")
    assert pd.read_csv("c.csv").groupby("cluster")["id"].min().isin([0, 30]).tolist() == [True] * 2


@pytest.mark.parametrize(
    "line, message",
    [
        ("fit absent.csv --out model", "does not exist"),
        ("fit t.csv --out t.csv", "also an input"),
        ("fit t.csv --out no/such/model", "does not exist"),
        ("fit t.csv --out model --columns x,z", "no column 'z'"),
        ("fit t.csv --out model --columns x,X", "named twice"),
        ("fit t.csv --out model --estimator histogram --columns x,kind", "row 1, column 'kind'"),
        ("fit t.csv --out model --bandwidth -1", "positive"),
        ("fit t.csv --out model --bandwidth [1,", "not JSON"),
        ("fit t.csv --out model --bins 3", "takes no bins"),
        ("fit t.csv --out model --adaptive no", "true or false"),
        ("fit t.csv --out model --estimator kde --label kind", "--label needs"),
        ("fit t.csv --out model --estimator knn-classifier", "needs --label"),
        ("fit t.csv --out model --estimator knn-density --weight w", "takes no --weight"),
        ("fit t.csv --out model --device cuda:99", "not available"),
        ("fit t.csv --out model --device gpu", "not a device"),
        ("score t.csv t.csv --out s.csv", "not a model file"),
        ("cluster t.csv --out c.xlsx", "must end in"),
    ],
)
def test_mistakes_get_a_message_and_write_nothing(line, message):
    before = Path("t.csv").read_bytes()
    assert message in refused(line)
    assert os.listdir() == ["t.csv"] and Path("t.csv").read_bytes() == before


def test_the_output_may_not_be_an_input_under_another_name():
    run("fit t.csv --out model")
    os.link("t.csv", "alias.csv")
    assert "also an input" in refused("score model t.csv --out alias.csv")
    assert "also an input" in refused("score model t.csv --out ./model")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "terminated"])
def test_an_interrupted_run_leaves_the_old_output(stop):
    np.save("q.npy", np.zeros((1_000_000, 3)))
    run("fit t.csv --out model")
    Path("s.csv").write_text("old")
    before = sorted(os.listdir())
    line = "-m torchdensity.cli score model q.npy --out s.csv --batch-rows 2"
    with subprocess.Popen(
        [sys.executable, *shlex.split(line)],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(p.stat().st_size for p in Path().glob(".*/s.csv")):
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert sorted(os.listdir()) == before and Path("s.csv").read_text() == "old"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "torchdensity.cli", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--bandwidth" in result.stdout and "click" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "matplotlib"}


def test_compile_takes_the_chosen_loops(monkeypatch):
    compiled = []
    monkeypatch.setattr(loops, "is_compiled", lambda _: False)
    monkeypatch.setattr(loops, "compile_now", compiled.append)
    run("compile --kernel Gaussian --dtype float32")
    variants = {part for each in compiled for part in each.variant}
    assert "gaussian" in variants and "tophat" not in variants
    assert {each.dtype for each in compiled} == {torch.float32}
    assert any(each.module.endswith("nearest") for each in compiled)
    assert "kernel" in refused("compile --kernel bell")
