"""Mean shift, and segmenting images."""

import copy

import numpy as np
import torch

import torchdensity as td
from benchmarks import datasets, torch_peers
from benchmarks.harness import Contender, Job


def _agreement(expected):
    from sklearn import metrics

    def describe(labels):
        labels = np.asarray(labels.cpu() if torch.is_tensor(labels) else labels).ravel()
        if len(labels) != len(expected):
            return "a share of the seeds"
        return f"{len(np.unique(labels))} clusters, ARI {metrics.adjusted_rand_score(expected, labels):.4f}"

    return describe


def _scikit_learn(array, width, bin_seeding, jobs=-1):
    from sklearn import cluster

    model = cluster.MeanShift(bandwidth=width, bin_seeding=bin_seeding, n_jobs=jobs)
    return Contender(lambda: model.fit(array).labels_, warm_up=False)


def flat(device, data, dim, n, width, bin_seeding=False, dtype="float64"):
    """Accuracy is agreement with scikit-learn."""
    x = datasets.points(data, n, dim).to(device, getattr(torch, dtype))
    array = x.cpu().numpy()
    peer = _scikit_learn(array, width, bin_seeding)

    def mlpack():
        import mlpack

        def run():
            return mlpack.mean_shift(input_=array.copy(), radius=width, labels_only=True)["output"]

        return Contender(run, warm_up=False)

    peers = {
        "scikit-learn": lambda: peer,
        "scikit-learn, one job": lambda: _scikit_learn(array, width, bin_seeding, None),
        "mlpack": mlpack,
    }
    model = td.MeanShift(width, "flat", "nearest", bin_seeding=bin_seeding)
    return Job(lambda: model.fit(x).labels_, peers, _agreement(peer.run()))


def _attention_loop(seeds, data):
    """The same stopping rule, with finished seeds leaving the batch."""
    ends, active = seeds.clone(), torch.arange(len(seeds), device=seeds.device)
    for _ in range(2000):
        moved = torch_peers.attention(ends[active], data)[1]
        still = (moved - ends[active]).norm(dim=1) > 1e-3
        ends[active], active = moved, active[still]
        if not len(active):
            break
    return ends


def photo_features(side):
    """Colour and position of a square of scikit-learn's sample photograph, in bandwidths."""
    from sklearn.datasets import load_sample_image

    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None, :, :, :427].float()
    colour = torch.nn.functional.interpolate(photo, (side, side), mode="area")[0].flatten(1).T
    return torch.cat(
        [colour / 20, torch.cartesian_prod(*[torch.arange(side)] * 2) / (side / 16)], 1
    )


def gaussian(device, data, dim=5, n=0, width=1.0, side=256):
    """The peer only climbs a share of the seeds; accuracy is whether they end at our modes."""
    x = (
        photo_features(side) if data == "photo" else datasets.points(data, n, dim).float() / width
    ).to(device)
    x = x - x.mean(0)
    model = td.MeanShift(1.0)
    rows = torch.randperm(len(x))[: len(x) if x.is_cuda or len(x) <= 10_000 else 2000]

    def accuracy(result):
        if result.ndim == 1:
            return f"{len(model.cluster_centers_)} modes"
        apart = (result - model.cluster_centers_[model.labels_[rows]]).norm(dim=1)
        return f"{(apart < 0.5).float().mean():.1%} of seeds end at our mode"

    peers = {
        "attention loop": lambda: Contender(
            lambda: _attention_loop(x[rows], x), len(rows) / len(x), False
        )
    }
    return Job(lambda: model.fit(x).labels_, peers, accuracy)


def basins(device, data, dim, n, width):
    """Every point labelled by its Gaussian basin, beside the flat window of equal variance."""
    x = datasets.points(data, n, dim).float().to(device)
    model, array, radius = td.MeanShift(width), x.cpu().numpy(), width * (dim + 4) ** 0.5
    peers = {"scikit-learn": lambda: _scikit_learn(array, radius, True)}
    return Job(lambda: model.fit(x).labels_, peers, _as_in_full(model, x))


def _as_in_full(model, x):
    rows = torch.randperm(len(x))[:3000]

    def accuracy(labels):
        if not torch.is_tensor(labels):
            return f"{len(np.unique(labels))} clusters"
        alone = copy.copy(model).set_params(share_paths=False).predict(x[rows])
        share = (alone == labels[rows]).float().mean()
        return f"{len(model.cluster_centers_)} clusters, {share:.2%} as in a full climb"

    return accuracy


def dozen(device, n, dim, apart, width):
    """Twelve unit Gaussians, whose centres have a deviation of ``apart``."""
    x = (torch.randn(n, dim) + apart * torch.randn(12, dim)[torch.randint(12, (n,))]).to(device)
    model = td.MeanShift(width)
    return Job(lambda: model.fit(x).labels_, {}, _as_in_full(model, x))


def photograph(device, photo, copies=1, colour=14, position=9):
    """400 by 600 pixels, side by side so many times. OpenCV only filters: it finds no regions."""
    import cv2
    from skimage import data, segmentation
    from sklearn.datasets import load_sample_image

    whole = data.coffee() if photo == "coffee" else load_sample_image(f"{photo}.jpg")
    array = np.tile(whole[:400, :600], (1, copies, 1))
    image = torch.tensor(array, device=device)

    def opencv():
        return cv2.pyrMeanShiftFiltering(array, 2 * position, 2 * colour)

    peers = {
        "OpenCV": lambda: Contender(opencv, warm_up=False),
        "quickshift": lambda: Contender(lambda: segmentation.quickshift(array), warm_up=False),
    }
    return Job(
        lambda: td.functional.segment(image, colour, position),
        peers,
        lambda labels: f"{int(labels.max()) + 1} regions" if labels.ndim == 2 else "",
    )
