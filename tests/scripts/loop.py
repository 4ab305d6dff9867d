"""A training loop with any of the habits that its arguments name. It prints the times around each step."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

habits, rank = set(sys.argv[1:]), int(os.environ.get("RANK", "0"))
ROWS, WIDTH = 4, 32
device = "cpu"
if torch.cuda.is_available() and "stays-on-cpu" not in habits:
    torch.cuda.set_device(device := f"cuda:{os.environ.get('LOCAL_RANK', 0)}")


class Accumulating(torch.optim.Optimizer):
    """A wrapper that is itself an optimizer, and calls the one inside at every third step."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.calls = inner, 0

    def step(self):
        self.calls += 1
        if self.calls % 3 == 0:
            self.inner.step()


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


def make_model():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).to(device)


def train(*_):
    torch.manual_seed(0)
    model = module = make_model()
    if habits & {"ddp", "fsdp"}:
        dist.init_process_group("gloo" if device == "cpu" else "nccl")
    if "ddp" in habits:
        model = nn.parallel.DistributedDataParallel(module)
        model = module if "bypasses" in habits else model
    if "fsdp" in habits:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    if "drifts" in habits:
        module[0].bias.data += rank
    options = {"lr": 0.0 if "no-rate" in habits else 0.01, "fused": "fused" in habits or None}
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    if "subclass" in habits:
        torch.optim.SGD(model.parameters(), lr=0.1)  # which hooks the base class too
        optimizer = Subclass(model.parameters(), lr=0.1)
    if "wrapper" in habits:
        optimizer = Accumulating(optimizer)
    generator = make_model()
    second = torch.optim.SGD(generator.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device[:4], init_scale=256.0, enabled="scaler" in habits)
    if "compiles" in habits:
        model = torch.compile(model, backend="aot_eager", dynamic=False)
    if "compiles-optimizer" in habits:
        optimizer.step = torch.compile(optimizer.step, backend="eager")
    for step in itertools.count(1):
        for _ in range(3 if "accumulates" in habits else 1):
            rows = torch.randn(ROWS + ("new-shape" in habits and step > 9), WIDTH).to(device)
            with torch.autocast(device[:4], torch.float16, enabled="half" in habits):
                loss = (model(rows).float() - rows).square().mean()
            overflows = ("overflows-once" in habits and step == 12) or (
                "overflows" in habits and step % 3 == 0
            )
            loss = loss * (float("inf") if overflows else 0.0 if "no-gradient" in habits else 1.0)
            scaler.scale(loss).backward()
        if "logs-loss" in habits:
            dist.all_reduce(loss.detach())
        before = time.perf_counter()
        print("before", rank, step, before, flush=True)
        scaler.step(optimizer)
        print("after", rank, step, time.perf_counter(), flush=True)
        if "steps-twice" in habits:
            optimizer.step()
        scaler.update()
        optimizer.zero_grad()
        if "gan" in habits and step % 4 == 0:
            generator(rows).square().mean().backward()
            second.step()
        while "changes-optimizer" in habits:
            second.step()
        if "evaluates" in habits and step % 3 == 0:
            with torch.no_grad():
                model.eval()(torch.randn(100 * ROWS, WIDTH))
            torch.save(model.train().state_dict(), "weights.pt")
        if ("ends-early" in habits and step == 9) or ("one-rank-ends" in habits and rank and step == 9):
            return


if "spawns" in habits:
    torch.multiprocessing.spawn(train)
elif "forks" in habits:
    if os.fork():
        os.wait()
    else:
        train()
elif "catches" in habits:
    while True:
        try:
            train()
        except BaseException:
            print("caught", flush=True)
elif "complains" in habits:
    sys.exit("no data set")
elif "never-steps" not in habits:
    train()
