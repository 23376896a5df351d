"""Learn a bandwidth with Adam on minibatches, and compare it with the one-call result."""

import torch
from settings import read_settings
from sklearn.datasets import load_diabetes

import torchdensity as td

settings = read_settings(__file__, __doc__)
torch.manual_seed(settings.seed)
X = torch.tensor(load_diabetes(scaled=False, as_frame=False).data[:, settings.columns]).float()
kde = td.KernelDensity("scott", bandwidth_type=settings.bandwidth_type, trainable=True).fit(X)
optimiser = torch.optim.Adam(kde.parameters(), settings.learning_rate)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.steps)

for step in range(settings.steps):
    rows = torch.randint(len(X), (settings.batch_size,))
    loss = kde.loo_loss(rows)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()
    if step % max(1, settings.steps // 10) == 0:
        print(f"step {step:4}  leave-one-out loss {kde.loo_loss().item():.4f}")

for name, model in {
    "Adam": kde,
    "loo": td.KernelDensity("loo", bandwidth_type=settings.bandwidth_type).fit(X),
}.items():
    print(f"{name}: {model.loo_loss().item():.4f} at {model.bandwidth_.detach().numpy().round(3)}")
