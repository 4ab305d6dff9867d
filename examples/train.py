"""An ordinary training script, which knows nothing of trainmark. It runs alone or under torchrun.

trainmark run --script "examples/train.py --batch {batch}" --batch 32,64 --items-per-step "{batch} rows"
"""

import argparse
import contextlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=64, help="rows in one pass, on one rank")
parser.add_argument("--accumulate", type=int, default=1, help="passes in one optimizer step")
parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp32")
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--steps", type=int, default=1_000_000)
parser.add_argument("--log-every", type=int, default=200)
options = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))))
width, is_distributed = options.width, "RANK" in os.environ
model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).to(device)
if is_distributed:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=options.precision == "fp16")
half_type = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(options.precision)

start = time.perf_counter()
for step in range(1, options.steps + 1):
    for later_passes in reversed(range(options.accumulate)):
        rows = torch.randn(options.batch, width, device=device)
        with model.no_sync() if is_distributed and later_passes else contextlib.nullcontext():
            with torch.autocast(device.type, half_type, enabled=half_type is not None):
                loss = nn.functional.mse_loss(model(rows), rows.flip(1)) / options.accumulate
            scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % options.log_every == 0:
        value = loss.item()  # which waits for the device
        print(
            f"step {step}: loss {value:.4f}, {options.log_every / (time.perf_counter() - start):.2f} steps/s"
        )
        start = time.perf_counter()
