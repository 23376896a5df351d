"""Train an embedding of handwritten digits in which a kernel density classifier does well."""

import torch
from settings import read_settings
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import nll_loss, normalize

from torchdensity.functional import class_log_posterior

settings = read_settings(__file__, __doc__)
torch.manual_seed(settings.seed)
pixels, digits = load_digits(return_X_y=True)
parts = train_test_split(pixels.astype("float32") / 16, digits, random_state=settings.seed)
X, X_test, y, y_test = map(torch.tensor, parts)

width = settings.hidden_units
network = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, settings.dimensions))
optimiser = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)
itself = torch.arange(settings.batch_size)


@torch.no_grad()
def held_out_accuracy():
    query, data = normalize(network(X_test)), normalize(network(X))
    scores = class_log_posterior(query, data, y, settings.bandwidth, num_classes=10)
    return (scores.argmax(1) == y_test).float().mean().item()


print(f"untrained: held-out accuracy {held_out_accuracy():.3f}")
for step in range(1, settings.steps + 1):
    rows = torch.randperm(len(X))[: settings.batch_size]
    z, labels = normalize(network(X[rows])), y[rows]
    # The other rows of the batch classify each row.
    scores = class_log_posterior(z, z, labels, settings.bandwidth, num_classes=10, exclude=itself)
    # A row that is alone in its class has no one to vote for it, and scores minus infinity.
    loss = nll_loss(scores.clamp_min(-100), labels)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % max(1, settings.steps // 5) == 0:
        print(f"step {step:4}  loss {loss.item():.4f}  held-out accuracy {held_out_accuracy():.3f}")
