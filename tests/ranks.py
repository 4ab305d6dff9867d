"""Trains an awkward model on several ranks under each strategy, and prints how far each ends from DDP.

    python ranks.py RANKS STRATEGY...

It runs in the oldest stack too, and forks its ranks so that they may outnumber the cores.
"""

import json
import os
import socket
import sys
import traceback

import embedding_ranks
import torch
import torch._dynamo  # once, and not in each rank's first optimizer
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from trainmark.api import SGD, Adam, Part, Workload, priority
from trainmark.worker.frameworks.pytorch.process_group import TorchPeers
from trainmark.worker.frameworks.pytorch.trainer import TorchTrainer
from trainmark.worker.protocol import RankInfo, RankPlacement, Rendezvous, Spec
from trainmark.worker.strategies import horovod_init

STEPS, WORDS, WIDTH = 8, 50, 16
MOMENTUM, ADAM = SGD(lr=0.05, momentum=0.9), Adam(lr=0.01, eps=1e-3)
SCENARIOS = {
    "sgd": {"optimizer": MOMENTUM},
    "adam": {"optimizer": ADAM},
    "clip_norm": {"optimizer": MOMENTUM, "clip_norm": 0.5},
    "clip_value": {"optimizer": ADAM, "clip_value": 0.01},
    "unused": {"optimizer": MOMENTUM, "has_unused_weights": True},
    "overflow": {"optimizer": MOMENTUM, "clip_value": 0.1},
}


class Awkward(nn.Module):
    """Tied weights, attention's output layer that is never called, batch norm, a layer called twice."""

    def __init__(self, has_branches=False):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, WORDS)
        self.output.weight = self.embedding.weight
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 * has_branches))

    def forward(self, words, branch=False):
        x = self.embedding(words)
        x = self.norm(self.attention(x, x, x)[0].mean(1))
        for block in self.blocks:
            x = self.twice(block(x))
        return self.output(self.branches[0](x) if branch else x)


def batch(step, rank):
    words = torch.randint(WORDS, (6, 5), generator=torch.Generator().manual_seed(100 * step + rank))
    return words, words[:, 0]


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


def train(strategy, scenario):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    name, _, size = strategy.partition(":")
    precision = "fp16" if scenario == "overflow" else "fp32"
    size = float(size) if size else None
    spec = Spec("", "", "tiny", 6, precision, "cpu", ranks, strategy=name, strategy_megabytes=size)
    workload = Workload(spec, RankPlacement(), torch.device("cpu"))
    torch.manual_seed(0)
    workload.model = part = Part(Awkward(scenario == "unused"), **SCENARIOS[scenario])
    trainer = TorchTrainer(workload, spec)
    for step in range(STEPS):  # with no autocast, a loss scaler changes nothing but what it skips
        words, targets = batch(step, rank)
        loss = F.cross_entropy(part(words, branch=scenario == "unused" and rank == 0), targets)
        overflows = scenario == "overflow" and step in (2, 6) and rank == ranks - 1
        trainer.learners[part].update(loss * 1e38 if overflows else loss)
    trainer.synchronize()
    learner = trainer.learners[part]
    return flat(map(learner.strategy.whole, learner.weights)), learner.evidence().skipped_updates


def train_by_hand():
    """Every rank's batch in turn, in one process."""
    torch.manual_seed(0)
    model, ranks = Awkward(), dist.get_world_size()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        for words, targets in (batch(step, rank) for rank in range(ranks)):
            (F.cross_entropy(model(words), targets) / ranks).backward()
        optimizer.step()
    return flat(model.parameters())


def own_script(wrap, scales=False):
    """A scheduler, two groups, accumulation, evaluation, a checkpoint, and a branch that comes and goes."""
    rank = dist.get_rank()
    torch.manual_seed(rank)
    module = Awkward(has_branches=True)
    groups = [
        [weight for weight in module.parameters() if (weight.dim() > 1) == matrix] for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], 0.01, eps=1e-3)
    scaler = torch.amp.GradScaler("cpu") if scales else None
    scale = scaler.scale if scaler else lambda loss: loss
    if wrap == "priority":
        model, optimizer = priority(module, optimizer, scaler=scaler, slice_megabytes=0.001)
    else:
        model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    schedule, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), []
    for step in range(STEPS):
        optimizer.zero_grad()
        words, targets = batch(step, rank)
        with (optimizer if wrap == "priority" else model).no_sync():
            scale(F.cross_entropy(model(words[:3]), targets[:3])).backward()
        loss = F.cross_entropy(model(words[3:], branch=step % 3 == 1 and rank == 0), targets[3:])
        scale(loss).backward()
        dist.all_reduce(loss.detach())
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        schedule.step()
        if step == 3:
            seen.append(module.state_dict()["twice.weight"].clone())
        if step == 5:
            with torch.no_grad():
                module.eval()(words)
            seen.append(flat(module.parameters()))
            module.train()
    state = optimizer.state_dict()["state"]
    return flat([*seen, *module.parameters(), state[0]["exp_avg"]])


def refusal(misuse):
    model = nn.Linear(4, 4)
    model.bias.requires_grad = False
    model, optimizer = priority(model, torch.optim.SGD(model.parameters(), lr=0.1))
    try:
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(4)).sum().backward()
            misuse(model)
            optimizer.step()
    except RuntimeError as error:
        return str(error)
    return None


def dropping_a_slice(strategy):
    """Its second message of gradients is not exchanged, once."""
    seen, names = [], ("all_reduce", "reduce_scatter_tensor", "reduce_scatter_single")
    if strategy.startswith("horovod"):
        import horovod.torch.optimizer as owner

        names = ("allreduce_async_",)
    else:
        owner = dist
    real = {name: getattr(owner, name) for name in names if hasattr(owner, name)}

    def dropping(name):
        def call(*args, **options):
            sent = options.get("input", args[1] if name.startswith("reduce") and len(args) > 1 else None)
            sent = args[0] if sent is None else sent
            if sent.numel() >= WIDTH * WIDTH // 2 and sent.any():
                seen.append(name)
                if len(seen) == 2:
                    sent.zero_()
            return real[name](*args, **options)

        return call

    vars(owner).update({name: dropping(name) for name in real})
    try:
        return train(strategy, "sgd")[0]
    finally:
        vars(owner).update(real)


def distance(ours, theirs):
    """The largest on any rank."""
    worst = (ours - theirs).abs().max().nan_to_num(1e9)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def compare(strategies):
    found = {"by hand": distance(train_by_hand(), train("ddp", "sgd")[0])}
    for scenario in SCENARIOS:
        if scenario == "overflow" and torch.__version__ < "2.3":
            continue  # it scales losses only on CUDA
        wanted, _ = train("ddp", scenario)
        for strategy in strategies:
            weights, skipped = train(strategy, scenario)
            found[f"{strategy} {scenario}"] = distance(weights, wanted)
            found[f"{strategy} {scenario} skipped"] = skipped
            if scenario == "sgd":
                found[f"{strategy} dropped"] = distance(dropping_a_slice(strategy), wanted)
    found["embeddings"] = embedding_ranks.compare(distance)
    found["own script"] = distance(own_script("priority"), own_script("ddp"))
    found["unfrozen"] = refusal(lambda model: model.bias.requires_grad_())
    if torch.__version__ >= "2.3":
        found["own script, scaled"] = distance(own_script("priority", scales=True), own_script("ddp"))
    found["clipped outside"] = refusal(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    found["second backward"] = refusal(lambda model: model(torch.ones(4)).sum().backward())
    return found


def be_rank(rank, ranks, listener, strategies):
    torch.set_num_threads(1)
    spec = Spec("", "", "tiny", 6, "fp32", "cpu", ranks, timeout_seconds=60)
    rendezvous = Rendezvous(*listener.getsockname())
    group = TorchPeers(
        spec, RankPlacement(rank), torch.device("cpu"), rendezvous, None if rank else listener.fileno()
    )
    if "horovod" in strategies:
        horovod_init.join(spec, group, rank, [RankInfo(number, "here", "cpu", "") for number in range(ranks)])
    found = compare(strategies)
    if rank == 0:
        print(json.dumps(found), flush=True)
    dist.barrier()
    if "horovod" in strategies:
        horovod_init.horovod().shutdown()


def main(ranks, *strategies):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    listener = socket.create_server(("127.0.0.1", 0))
    for rank in range(int(ranks)):
        if os.fork() == 0:
            try:
                be_rank(rank, int(ranks), listener, strategies)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
    sys.exit(any([os.wait()[1] for _ in range(int(ranks))]))  # noqa: C419


if __name__ == "__main__":
    main(*sys.argv[1:])
