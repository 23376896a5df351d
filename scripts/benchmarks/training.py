"""Whole training steps of the two examples, beside the same losses in plain torch."""

import itertools
import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss, normalize

import torchdensity as td
from benchmarks.harness import Contender, Job

CLASSES, FEATURES = 10, 16


def _encoder(inputs, device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, FEATURES)).to(device)


def _batch(n, inputs, device):
    labels = torch.randint(CLASSES, (n,), device=device)
    centres = torch.randn(CLASSES, inputs, device=device)
    return centres[labels] + torch.randn(n, inputs, device=device), labels


def _stepper(parameters, loss_of, afterwards=lambda: None):
    """At a learning rate of zero, so that every contender keeps facing the same problem."""
    optimiser = torch.optim.Adam(parameters, 0.0, fused=True)

    def step():
        loss = loss_of()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        afterwards()
        return loss.detach()

    return step


def _describe(loss):
    return f"loss {loss.item():.5f}"


def embedding(device, n, bandwidth=0.3):
    x, labels = _batch(n, 64, device)
    itself, members = torch.arange(n, device=device), torch.eye(CLASSES, device=device)[labels]
    diagonal = torch.zeros(n, n, device=device).fill_diagonal_(-math.inf)

    def ours(z):
        return td.functional.class_log_posterior(
            z, z, labels, bandwidth, num_classes=CLASSES, exclude=itself
        )

    def by_product(z):
        """The rows have unit length, so their products stand for their distances."""
        return (torch.addmm(diagonal, z, z.T, alpha=bandwidth**-2).softmax(1) @ members).log()

    def by_cdist(z):
        return (
            (diagonal - torch.cdist(z, z).square() / (2 * bandwidth**2)).softmax(1) @ members
        ).log()

    def step_of(scores):
        network = _encoder(64, device)
        return _stepper(
            network.parameters(),
            lambda: nll_loss(scores(normalize(network(x))).clamp_min(-100), labels),
        )

    peers = {
        "torch product": lambda: Contender(step_of(by_product)),
        "torch cdist": lambda: Contender(step_of(by_cdist)),
    }
    return Job(step_of(ours), peers, _describe)


class PlainBank(nn.Module):
    """A ring buffer, and one matrix product for the distances."""

    def __init__(self, rows, widths):
        super().__init__()
        self.rows, self.oldest, self.log_widths = rows.clone(), 0, nn.Parameter(widths.log())

    def forward(self, z):
        scale = (-self.log_widths).exp()
        z, rows = z * scale, self.rows * scale
        log_sums = torch.addmm(rows.square().sum(1) / -2, z, rows.T).logsumexp(1)
        constant = math.log(len(rows)) + FEATURES / 2 * math.log(2 * math.pi)
        return log_sums - z.square().sum(1) / 2 - (self.log_widths.sum() + constant)

    def partial_fit(self, z):
        self.rows[self.oldest : self.oldest + len(z)] = z.detach()
        self.oldest = (self.oldest + len(z)) % len(self.rows)


def bank(device, n, rows):
    x, labels = _batch(rows + n, 32, device)
    first = _encoder(32, device)(x[n:]).detach()
    widths = first.std(0) * rows ** (-1 / (FEATURES + 4))
    x, labels = x[:n], labels[:n]

    def step_of(density):
        encoder, head = _encoder(32, device), nn.Linear(FEATURES, CLASSES, device=device)
        # The bank takes its own rows again, so that the losses stay comparable.
        turns = itertools.cycle(first.split(n))

        def loss():
            features = encoder(x)
            return cross_entropy(head(features), labels) - density(features.detach()).mean()

        parameters = [*encoder.parameters(), *head.parameters(), *density.parameters()]
        return _stepper(parameters, loss, lambda: density.partial_fit(next(turns)))

    ours = td.KernelDensity(widths, trainable=True, max_rows=rows).fit(first)
    peers = {"torch product": lambda: Contender(step_of(PlainBank(first, widths)))}
    return Job(step_of(ours), peers, _describe)
