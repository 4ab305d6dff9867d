"""Trains a linear layer with Lightning. The arguments are the precision and the number of devices."""

import sys

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 32)

    def training_step(self, rows, index):
        print("step", self.global_rank, self.global_step + 1, flush=True)
        return (self.layer(rows) - rows).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


precision, devices = sys.argv[1:]
options = {"precision": precision}
if precision == "cpu-scaler":  # Lightning's own choice has a loss scaler only on a GPU
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    options = {"plugins": [scaled]}
lightning.Trainer(
    devices=int(devices),
    accumulate_grad_batches=2,
    max_epochs=-1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    **options,
).fit(Model(), torch.utils.data.DataLoader(torch.randn(1024, 32), batch_size=4))
