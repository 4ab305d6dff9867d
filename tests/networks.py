"""Workload files for the tests of translation."""

import textwrap
from pathlib import Path

_FILE = """
import torch
from torch import nn
from torch.nn import functional as F
from trainmark.api import SGD, Adam, AdamW, Part, Workload

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3, padding=1)
        self.strided = nn.Conv2d(4, 6, 3, stride=2, padding=1)
        self.norm = nn.BatchNorm2d(6)
        self.flatten = nn.Flatten()
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(96, 5)

    def forward(self, x):
        x = F.relu(self.norm(self.strided(F.relu(self.first(x)))))
        return self.head(self.drop(self.flatten(x)))

class Base(Workload):
    default_batch = 4

    def build(self):
        self.model = Part(Net(), SGD(lr=0.05, momentum=0.9, weight_decay=0.01))

    def batches(self):
        return [(torch.randn(self.batch, 3, 8, 8), torch.randint(5, (self.batch,))) for _ in range(3)]

    def loss(self, images, labels):
        return F.cross_entropy(self.model(images), labels)

    def step(self, batch, trainer):
        trainer.update(self.model, self.loss(*batch))
        return len(batch[0])

class Changed(Base):
"""

# One network that uses every operator with a translation that the built-in networks do not.
EVERYTHING = """
class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Conv2d(3, 8, (3, 2), padding="same", bias=False)
        self.grouped = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)
        self.depthwise = nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=8)
        self.frozen = nn.BatchNorm2d(16).eval().requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(16, 1, 1))
        self.mix = nn.Linear(16, 16)
        self.layer_norm = nn.LayerNorm(16)
        self.rows = nn.BatchNorm1d(48, affine=False, momentum=0.3)
        self.head = nn.Linear(48, 5)
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        x = F.hardswish(self.grouped(F.leaky_relu(self.wide(x / 2 - 0.1), 0.2)))
        x = self.frozen(self.depthwise(F.avg_pool2d(F.silu(x), 3, 1, 1)))
        x = F.relu6(4 * x) * F.hardsigmoid(x.mean((2, 3), keepdim=True)) + self.gain * torch.tanh(x)
        x = F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
        tokens = F.gelu(self.mix(self.layer_norm(x.flatten(2).transpose(1, 2))))
        pooled = F.adaptive_avg_pool2d(x, (2, 1)).view(x.size(0), -1)
        both = torch.cat([tokens[:, 1:].softmax(1).square().sum(1), F.gelu(pooled, approximate="tanh")], 1)
        return self.head(self.rows((1 - both.float().sigmoid()).sqrt() + (-both.abs()).exp() ** 2))

def build(self):
    self.model = Part(self.Layers(), RECIPE)
    self.target = torch.linspace(0, 1, 5)

def loss(self, images, labels):
    scores = self.model(images)
    smooth = F.cross_entropy(scores, labels, label_smoothing=0.1)
    return smooth + F.nll_loss(F.log_softmax(scores, 1), labels) + F.mse_loss(scores.mean(0), self.target)
"""


def write_network(folder, changes="pass", name="net"):
    path = Path(folder, f"{name}.py")
    path.write_text(_FILE + textwrap.indent(textwrap.dedent(changes), "    ") + "\n")
    return path
