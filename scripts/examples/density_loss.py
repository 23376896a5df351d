"""Train a small network to turn noise into two moons, with kernel divergences as the loss."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from settings import read_settings
from sklearn.datasets import make_moons
from torch import nn

from torchdensity.functional import kl_divergence

settings = read_settings(__file__, __doc__)
torch.manual_seed(settings.seed)
target = torch.tensor(make_moons(20_000, noise=0.05, random_state=settings.seed)[0]).float()
width = settings.hidden_units
network = nn.Sequential(
    nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
)
optimiser = torch.optim.Adam(network.parameters(), settings.learning_rate)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.steps)

for step in range(settings.steps):
    # A wide kernel pulls from afar; a narrow one then draws the detail.
    bandwidth = settings.first_bandwidth * (settings.last_bandwidth / settings.first_bandwidth) ** (
        step / settings.steps
    )
    made = network(torch.randn(settings.batch_size, 4))
    real = target[torch.randint(len(target), (settings.batch_size,))]
    loss = kl_divergence(made, real, bandwidth) + kl_divergence(real, made, bandwidth)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()
    if step % max(1, settings.steps // 10) == 0:
        print(f"step {step:4}  bandwidth {bandwidth:.3f}  symmetric divergence {loss.item():.3f}")

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
axes.scatter(*target[:2000].T, s=4, color="0.7", label="target")
axes.scatter(*network(torch.randn(2000, 4)).detach().T, s=4, label="network")
axes.legend()
Path(settings.out).parent.mkdir(parents=True, exist_ok=True)
figure.savefig(settings.out)
print(f"Saved {settings.out}")
