import json
import subprocess
import sys

import pytest
import torch
from commands import ROOT, write_workload
from optimizer_ranks import OPTIMIZERS, Regression, inputs, make_model, plain_loop, schedule, with_trainer
from torch.optim import lr_scheduler

from trainmark.api import SGD, Part, UnsupportedError
from trainmark.worker.frameworks.pytorch.adapter import count_step_flops
from trainmark.worker.frameworks.pytorch.export.translation import translate
from trainmark.worker.frameworks.pytorch.fastest.snapshot import Snapshot
from trainmark.worker.frameworks.pytorch.trainer import TorchTrainer
from trainmark.worker.protocol import BadInputError, RankPlacement, Spec

ROUNDING = 1e-5


def assembled(optimizer, model=None, **options):
    spec = Spec("", "", "tiny", 6, "fp32", "cpu")
    workload = Regression(spec, RankPlacement(), torch.device("cpu"))
    workload.model = Part(model or make_model(), optimizer, **options)
    return workload, TorchTrainer(workload, spec)


def train(trainer, steps):
    for step in range(steps):
        trainer.step(inputs(step, 0), trainer)
    [learner] = trainer.learners.values()
    return [weight.detach().clone() for weight in learner.weights]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("precision", "micro_batch"), [("fp32", None), ("fp32", 4), ("fp16", 4)])
def test_one_rank_reaches_a_plain_loops_weights(name, precision, micro_batch):
    got, skips = with_trainer(name, precision, micro_batch=micro_batch), precision == "fp16"
    assert (got - plain_loop(name, skips=skips)).abs().max() < ROUNDING
    assert (got - plain_loop(name, skips=skips, has_schedule=False)).abs().max() > 100 * ROUNDING


@pytest.mark.system
def test_two_ranks_reach_a_plain_loops_weights_or_say_why_not():
    done = subprocess.run(
        [sys.executable, ROOT / "tests" / "optimizer_ranks.py"], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    for name in ("adafactor", "lion"):
        assert "one layer at a time" in found.pop(f"priority {name}")
        assert "divides the optimizer's parameter groups" in found.pop(f"tp {name}")
    for setup in ("fsdp", "shard"):
        assert "Adafactor cannot update sharded weights" in found.pop(f"{setup} adafactor")
    assert len(found) == 14
    assert found == pytest.approx(dict.fromkeys(found, 0), abs=ROUNDING)


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS.values(), SGD(lr=0.1, momentum=0.9)])
def test_a_rollback_restores_the_optimizer_and_the_schedule(optimizer):
    workload, trainer = assembled(optimizer, schedule=schedule)
    snapshot = Snapshot(workload, trainer)
    first = train(trainer, 3)
    snapshot.restore()
    torch.testing.assert_close(train(trainer, 3), first, rtol=0, atol=0)


def test_an_optimizers_own_products_are_not_the_models():
    def flops(optimizer):
        model = torch.nn.Sequential(torch.nn.Linear(8, 4, bias=False))
        return count_step_flops(*assembled(optimizer, model), iter([inputs(0, 0)])).by_precision

    assert flops(torch.optim.Muon) == {"fp32": 2 * 2 * 6 * 8 * 4}  # forward, and the weight's gradient


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "error", "words"),
    [
        (torch.optim.LBFGS, None, UnsupportedError, "LBFGS needs a closure"),
        (SGD(0.1), lr_scheduler.ReduceLROnPlateau, UnsupportedError, "needs a validation metric"),
        (lambda weights: torch.optim.SGD(weights[1:]), None, BadInputError, "lacks the trainable weight 0.w"),
        (lambda _: torch.optim.SGD(make_model().parameters()), None, BadInputError, "not its Part's"),
        (lambda weights: None, None, BadInputError, "must return a torch.optim.Optimizer"),
        (SGD(0.1), lambda step: 0.5, BadInputError, "return a scheduler"),
        (torch.optim.SGD, lambda made: lr_scheduler.OneCycleLR(made, 0.1, 4), BadInputError, "more steps"),
        (torch.optim.SGD(make_model().parameters()), None, TypeError, "lambda weights"),
        (SGD, None, TypeError, r"SGD\(lr=0.01\)"),
    ],
)
def test_what_cannot_be_stepped_is_refused_with_the_fix(optimizer, scheduler, error, words):
    with pytest.raises(error, match=words):
        train(assembled(optimizer, schedule=scheduler)[1], 8)


@pytest.mark.parametrize(
    "arguments", ["torch.optim.SGD", "SGD(0.1), schedule=torch.optim.lr_scheduler.LinearLR"]
)
def test_other_frameworks_do_not_train_with_something_else(tmp_path, arguments):
    path = write_workload(
        tmp_path, "own", f"def build(self): self.model = Part(nn.Linear(16, 16), {arguments})"
    )
    with pytest.raises(UnsupportedError, match="no learning-rate schedule"):
        translate(Spec("own", str(path), "tiny", 4, "fp32", "cpu"))
