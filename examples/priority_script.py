"""Priority scheduling in a script of your own: `torchrun --nproc-per-node 2 examples/priority_script.py`."""

import os

import torch
import torch.distributed as dist
from torch import nn

from trainmark.api import priority

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())

model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
model, optimizer = priority(model, optimizer)  # in place of DistributedDataParallel
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=50, gamma=0.5)

for step in range(101):
    inputs = torch.randn(64, 32, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

optimizer.flush()  # before reading weights other than through the model or its state_dict()
dist.destroy_process_group()
