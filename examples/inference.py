"""A workload that does not train: an encoder that turns sentences into vectors.

trainmark run examples/inference.py --batch 1,16 --precision fp32,bf16
"""

import torch
from torch import nn

from trainmark.api import Workload

WORDS, TOKENS = 1000, 32


class Embeddings(Workload):
    trains = False
    unit = "sentences"
    default_batch = 16

    def build(self):
        width = self.pick(full=768, small=128, tiny=16)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.model = nn.Sequential(nn.Embedding(WORDS, width), nn.TransformerEncoder(layer, 2))

    def batches(self):
        return [torch.randint(WORDS, (self.batch, TOKENS)) for _ in range(8)]

    def step(self, batch, trainer):
        self.model(batch).mean(1)
        return len(batch)
