"""Trains on two simulated GPUs with DDP and with `priority`, and prints what the last steps cost."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from trainmark.api import priority

ROWS, WIDTH, BATCH = 500, 8, 4
PLANNING_STEPS, LENGTHS = 4, [3, 5, 70, 4]  # a rank adds its number. The third step looks up most rows


def train(rank, wrap, scales):
    import simulated_gpu

    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(ROWS, WIDTH, padding_idx=0), nn.Linear(WIDTH, 1)).cuda()
    optimizer = torch.optim.Adam(module.parameters(), 0.01, eps=1e-3, fused=True)
    scaler = torch.amp.GradScaler(enabled=scales)
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(module)
    else:
        options = {"scaler": scaler, "slice_megabytes": 0.002, "rows": wrap == "rows"}
        model, optimizer = priority(module, optimizer, **options)
    torch.manual_seed(rank)
    batches = [torch.randint(ROWS, (BATCH, length + rank)).cuda() for length in LENGTHS * 2]
    for step, words in enumerate(batches):
        if step == PLANNING_STEPS:
            before = simulated_gpu.counters()
        optimizer.zero_grad()
        scaler.scale(model(words).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    weights = module.state_dict().values()
    counts = {name: value - before[name] for name, value in simulated_gpu.counters().items()}
    return {**counts, "weights": torch.cat([weight.flatten() for weight in weights]).tolist()}


def main(store):
    rank = int(os.fork() == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    found = [
        {wrap: train(rank, wrap, scales) for wrap in ("ddp", "dense", "rows")} for scales in (False, True)
    ]
    if not rank:
        print(json.dumps(found), flush=True)
        assert not os.wait()[1]
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
