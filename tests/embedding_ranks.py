"""Trains a model of awkward embeddings with `priority` and with DDP, in the ranks of `ranks.py`."""

import copy
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from trainmark.api import priority
from trainmark.worker.protocol import LinkSpeed
from trainmark.worker.strategies.p3 import planner

STEPS, ROWS, WIDTH, CROWDED_STEP = 10, 400, 8, 7
# With the first, backward hides all sending. With the second, the link is the limit.
LINKS = {"fast": LinkSpeed(2e7, 1e-4), "slow": LinkSpeed(1e4, 1e-4)}
SCENARIOS = {
    "sgd": {},
    "adam": {"adam": True},
    "clip_norm": {"clip_norm": 0.05},
    "clip_value": {"adam": True, "clip_value": 0.001},
    "accumulation": {"accumulates": True},
    "overflow": {"scales": True},
}
# Each with whether the table can still be sent by rows.
HABITS = {
    **dict.fromkeys(["one rank skips", "freezing", "abandoned backward", "copy"], True),
    **dict.fromkeys(["second weight", "checkpoint in eval", "vmap"], False),
}


class Shifted(nn.Embedding):
    def forward(self, words):
        return super().forward((words + 1) % ROWS)


class Embeddings(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.padded = nn.Embedding(2 * ROWS, WIDTH, padding_idx=0)
        self.shared, self.alias = nn.Embedding(2 * ROWS, WIDTH), nn.Embedding(2 * ROWS, WIDTH)
        self.alias.weight = self.shared.weight
        self.bag, self.rare = nn.EmbeddingBag(2 * ROWS, WIDTH), nn.Embedding(2 * ROWS, WIDTH)
        self.sparse = nn.Embedding(2 * ROWS, WIDTH, sparse=sparse)
        # These must be sent whole.
        self.tied, self.read, self.penalised, self.full = (nn.Embedding(ROWS, WIDTH) for _ in range(4))
        self.shifted, self.output = Shifted(ROWS, WIDTH), nn.Linear(WIDTH, ROWS)
        self.output.weight = self.tied.weight

    def forward(self, words, uses_rare, is_crowded):
        tables = (self.shared, self.sparse, self.tied, self.read, self.penalised, self.shifted)
        x = sum(table(words) for table in tables) + self.padded(input=words) + self.alias((words + 3).int())
        x = x.mean(1) + self.bag(words) + self.full(torch.arange(ROWS)).mean(0) + self.read.weight.mean(0)
        if is_crowded:
            x = x + self.padded(torch.arange(2 * ROWS)).mean(0)
        return self.output((x + self.rare(words).mean(1) if uses_rare else x).tanh())


def train(link, adam=False, accumulates=False, scales=False, late_penalty=False, **options):
    """Return the last weights, and the optimizer. Without a link, DDP trains."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    module = Embeddings(sparse=link is not None)
    weights = list(module.parameters())
    optimizer = torch.optim.Adam(weights, 0.01, eps=1e-3) if adam else torch.optim.SGD(weights, 0.5, 0.9)
    scaler = torch.amp.GradScaler("cpu") if scales else None
    if link:
        with mock.patch.multiple(planner, measure_link=lambda *_: LINKS[link], _CPU_MESSAGE_SECONDS=0.0005):
            model, optimizer = priority(module, optimizer, scaler=scaler, **options)
    else:
        model = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    if link == "fast":
        module.padded.weight.register_hook(lambda _: None if optimizer.is_planned else time.sleep(0.05))

    def backward(words, step):
        uses_rare = step % 3 == 2 and rank == 0
        loss = F.cross_entropy(model(words, uses_rare, step == CROWDED_STEP and rank == 1), words[:, 1])
        loss = loss + 0.001 * module.penalised.weight.square().sum()
        if late_penalty and step == STEPS - 1:
            loss = loss + module.padded.weight.square().sum()
        loss = loss * 1e38 if scales and step in (2, 6) and rank == ranks - 1 else loss
        (scaler.scale(loss) if scaler else loss).backward()

    for step in range(STEPS):
        generator = torch.Generator().manual_seed(100 * step + rank)
        words = F.pad(torch.randint(ROWS, (6, 2 + rank + step % 3), generator=generator), (0, 1))
        optimizer.zero_grad()
        if accumulates:
            with (optimizer if link else model).no_sync():
                backward(words[3:], step)
        backward(words[:3], step)
        if not link and "clip_norm" in options:
            nn.utils.clip_grad_norm_(weights, options["clip_norm"])
        if not link and "clip_value" in options:
            nn.utils.clip_grad_value_(weights, options["clip_value"])
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
    return torch.cat([weight.flatten() for weight in module.state_dict().values()]), optimizer


def unusual_script(habit, rows):
    """Return the last weights of a script that has one unusual habit, and the tables that went by rows."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
    if habit == "second weight":
        module[0].extra = nn.Parameter(torch.ones(ROWS))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    with mock.patch.object(planner, "measure_link", return_value=LINKS["slow"]):
        model, optimizer = priority(module, optimizer, rows=rows)
    model.train(habit != "checkpoint in eval")
    for step in range(7):
        words = torch.arange(4) + 10 * step + rank
        if habit == "freezing":
            module[1].requires_grad_(step not in (2, 3))
        if habit == "copy" and step == 5:
            optimizer.flush()
            copy.deepcopy(module).double()(torch.arange(ROWS))
        if habit == "checkpoint in eval" and step:
            first = torch.ones(1, requires_grad=True)
            x = checkpoint(lambda one, words: one * module[0](words), first, words, use_reentrant=True)
            loss = module[2](module[1](x)).square().mean()
        else:
            loss = (torch.vmap(model) if habit == "vmap" and step else model)(words).square().mean()
        if habit == "abandoned backward":
            loss.backward(retain_graph=True)
        optimizer.zero_grad()
        if not (habit == "one rank skips" and step == 5 and rank):
            loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    optimizer.close()
    return torch.cat([weight.flatten() for weight in module.state_dict().values()]), optimizer.details


def compare(distance):
    found = {}
    for scenario, options in SCENARIOS.items():
        if scenario == "overflow" and not hasattr(torch.amp, "GradScaler"):
            continue
        wanted, _ = train(None, **options)
        for link in LINKS:
            weights, optimizer = train(link, **options)
            found[f"{link} {scenario}"] = {"distance": distance(weights, wanted), **optimizer.details}
    found["whole"] = train("slow", rows=False, late_penalty=True)[1].details
    try:
        train("slow", late_penalty=True)
    except RuntimeError as error:
        found["late penalty"] = str(error)
    for habit in HABITS if torch.__version__ >= "2.3" else ():
        (weights, details), (wanted, _) = (unusual_script(habit, rows) for rows in (True, False))
        found[habit] = {"distance": distance(weights, wanted), **details}
    return found
