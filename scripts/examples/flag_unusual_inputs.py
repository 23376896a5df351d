"""Flag unusual inputs with a bank of a classifier's newest features, kept up to date as it trains.

The inputs are simulated: readings of 32 sensors, from a machine that runs in one of several modes.
Modes that training never showed are the unusual inputs.
"""

import torch
from settings import read_settings
from torch import nn
from torch.nn.functional import cross_entropy

import torchdensity as td

SENSORS = 32

settings = read_settings(__file__, __doc__)
torch.manual_seed(settings.seed)
known, unknown = torch.randn(2, settings.modes, SENSORS)


def readings(modes, count):
    labels = torch.randint(len(modes), (count,))
    return modes[labels] + settings.noise * torch.randn(count, SENSORS), labels


width = settings.hidden_units
encoder = nn.Sequential(nn.Linear(SENSORS, width), nn.ReLU(), nn.Linear(width, settings.dimensions))
head = nn.Linear(settings.dimensions, settings.modes)
bank = td.KernelDensity("scott", trainable=True, max_rows=settings.bank_rows)
bank.fit(encoder(readings(known, settings.batch_size)[0]))
optimiser = torch.optim.Adam(
    [
        {"params": [*encoder.parameters(), *head.parameters()]},
        {"params": bank.parameters(), "lr": settings.bandwidth_learning_rate},
    ],
    settings.learning_rate,
    fused=True,
)
# The bank's rows come from earlier steps, so its p-values hold only once the encoder slows down.
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.steps)


@torch.no_grad()
def share_flagged(modes):
    p_values = bank.p_value(encoder(readings(modes, 2000)[0]))
    return (p_values < settings.alpha).float().mean().item()


for step in range(1, settings.steps + 1):
    x, labels = readings(known, settings.batch_size)
    features = encoder(x)
    # The batch is not in the bank yet, so its likelihood is a held-out one, which trains the bandwidth.
    loss = cross_entropy(head(features), labels) - bank(features.detach()).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()
    bank.partial_fit(features)
    if step % max(1, settings.steps // 5) == 0:
        print(
            f"step {step:4}  bank of {len(bank.data_)} rows  flagged: "
            f"{share_flagged(known):.1%} of ordinary inputs, {share_flagged(unknown):.1%} of unusual ones"
        )
