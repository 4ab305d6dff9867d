"""Trains with optimizers and schedules of a workload's own, and prints how far each ends from a plain loop.

python optimizer_ranks.py
"""

import json
import warnings

import torch
import torch._dynamo  # once, and not in each rank's first optimizer
import torch.distributed as dist
from forked_ranks import fork_ranks
from torch import nn
from torch.optim import lr_scheduler

from trainmark.api import Part, UnsupportedError, Workload
from trainmark.worker.frameworks.pytorch.process_group import TorchPeers
from trainmark.worker.frameworks.pytorch.trainer import TorchTrainer
from trainmark.worker.protocol import RankPlacement, Rendezvous, Spec

STEPS, BATCH, CLIP_NORM = 6, 6, 0.2
OVERFLOWING_STEP = 2


class Lion(torch.optim.Optimizer):
    """Smooth, so that rounding flips no sign, and with a count of its steps on the host."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for weight in group["params"]:
                weight.sub_((10 * weight.grad).tanh(), alpha=group["lr"] / self.steps)


def grouped(weights):
    groups = [[weight for weight in weights if weight.dim() == dim] for dim in (1, 2)]
    return torch.optim.NAdam([{"params": groups[0], "lr": 0.03}, {"params": groups[1]}], lr=0.01, eps=1e-3)


OPTIMIZERS = {
    "groups": grouped,
    "adagrad": lambda weights: torch.optim.Adagrad(weights, lr=0.3, initial_accumulator_value=0.1),
    "adafactor": lambda weights: torch.optim.Adafactor(weights, lr=0.05),
    "lion": Lion,
}


def schedule(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.6)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def inputs(step, rank):
    return torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, x):
    return (model(x) - x[:, :4]).square().mean()


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


def plain_loop(name, ranks=1, skips=False, has_schedule=True):
    """All ranks' batches as one, with no loss scaler: the step that overflows is left out."""
    model = make_model()
    optimizer = OPTIMIZERS[name](list(model.parameters()))
    scheduler = schedule(optimizer)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, torch.cat([inputs(step, rank) for rank in range(ranks)])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        if not (skips and step == OVERFLOWING_STEP):
            optimizer.step()
        if has_schedule:
            scheduler.step()
    return flat(model.parameters())


class Regression(Workload):
    factor = 1.0

    def step(self, batch, trainer):
        trainer.update(self.model, self.factor * loss_of(self.model, batch))
        return len(batch)

    def tensor_parallel_plan(self, part):
        from torch.distributed.tensor.parallel import ColwiseParallel

        return {"0": ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())}


def with_trainer(name, precision="fp32", rank=0, **settings):
    spec = Spec("", "", "tiny", BATCH, precision, "cpu", **settings)
    workload = Regression(spec, RankPlacement(rank), torch.device("cpu"))
    workload.model = part = Part(make_model(), OPTIMIZERS[name], schedule=schedule, clip_norm=CLIP_NORM)
    trainer = TorchTrainer(workload, spec)
    trainer._half_type = None  # with no autocast, a loss scaler changes nothing but what it skips
    for step in range(STEPS):
        overflows = precision == "fp16" and step == OVERFLOWING_STEP and rank == spec.ranks - 1
        workload.factor = 1e38 if overflows else 1.0
        trainer.step(inputs(step, rank // spec.tp), trainer)
    trainer.synchronize()
    learner = trainer.learners[part]
    return flat(map(learner.strategy.whole, learner.weights))


def compare(rank):
    setups = {name: {"strategy": name} for name in ("ddp", "fsdp", "priority")}
    setups.update(shard={"shard": 2}, tp={"shard": 1, "tp": 2})
    found = {}
    for label, settings in setups.items():
        for name in OPTIMIZERS:
            scales = "strategy" in settings and name != "adagrad"  # a layout takes no fp16
            wanted = plain_loop(name, 2 // settings.get("tp", 1), skips=scales)
            try:
                got = with_trainer(
                    name, "fp16" if scales else "fp32", rank, ranks=2, micro_batch=4, **settings
                )
            except UnsupportedError as error:
                found[f"{label} {name}"] = str(error)
                continue
            worst = (got - wanted).abs().max().nan_to_num(1e9)
            dist.all_reduce(worst, dist.ReduceOp.MAX)
            found[f"{label} {name}"] = worst.item()
    return found


def be_rank(rank, listener):
    torch.set_num_threads(1)
    spec = Spec("", "", "tiny", BATCH, "fp32", "cpu", 2, timeout_seconds=60)
    rendezvous = Rendezvous(*listener.getsockname())
    peers = TorchPeers(
        spec, RankPlacement(rank), torch.device("cpu"), rendezvous, None if rank else listener.fileno()
    )
    found = compare(rank)
    if rank == 0:
        print(json.dumps(found), flush=True)
    peers.gather(None)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fork_ranks(be_rank, 2)
