import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from training import build

from trainmark.plan import catalog
from trainmark.worker.frameworks.pytorch import compat
from trainmark.worker.frameworks.pytorch.adapter import count_step_flops
from trainmark.worker.frameworks.pytorch.inference import OutputWatch
from trainmark.worker.frameworks.pytorch.measure.flop_counter import FlopCounter
from trainmark.worker.protocol import UnsupportedError

TAKERS = [name for name, known in catalog.built_in().items() if known.takes_forward_only]


@pytest.fixture(autouse=True)
def fused_transformer():
    yield
    torch.backends.mha.set_fastpath_enabled(True)  # inference in half precision turns it off


def forward_only(name, **changes):
    return build(name, forward_only=True, shard=0, **changes)


@pytest.mark.parametrize("name", [name for name in TAKERS if name not in ("llama70b", "llama405b")])
def test_a_forward_step_runs_in_its_precision_and_changes_nothing(name):
    workload, trainer, loop = forward_only(name, precision="bf16")
    module, watch = workload.model.module, OutputWatch(trainer.modules)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    with watch.watching():
        counts = count_step_flops(workload, trainer, loop.feed.batches)
    assert set(counts.by_precision) == {"bf16"}
    assert counts.items == workload.batch * workload.details.get("tokens_per_sequence", 1)
    assert (watch.evidence().outputs, watch.evidence().non_finite_outputs) == (1, 0)
    assert not trainer.learners
    assert not any(layer.training for layer in module.modules())
    assert all(weight.grad is None for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_classifiers_flops_are_those_that_pytorch_counts_for_its_forward_pass():
    workload, trainer, loop = forward_only("lenet")
    with FlopCounterMode(display=False) as theirs:
        workload.model.module(next(loop.feed.batches)[0])
    assert count_step_flops(workload, trainer, loop.feed.batches).by_precision == {
        "fp32": theirs.get_total_flops()
    }


def test_a_large_models_logits_give_the_loss_that_training_starts_from():
    inferring, _, loop = forward_only("llama8b")
    training, _, _ = build("llama8b")
    tokens, targets = next(loop.feed.batches)
    logits = inferring.model(tokens, targets=None)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    torch.testing.assert_close(loss, training.model(tokens, targets=targets)[0].detach())


def test_an_untrained_deep_resnet_keeps_small_activations_at_a_batch_of_one():
    workload, _, loop = forward_only("resnet101", batch=1)
    images, model = next(loop.feed.batches)[0], workload.model.module
    assert model(images).abs().max() < 100
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
    assert model(images).abs().max() > 1000


@pytest.mark.parametrize("is_whole_layer", [True, False])
def test_pytorchs_fused_transformer_operators_count_as_their_parts(is_whole_layer):
    layer, x = nn.TransformerEncoderLayer(16, 2, 48, dropout=0, batch_first=True), torch.randn(3, 5, 16)
    with torch.no_grad(), FlopCounter(torch.device("cpu")) as counter:
        layer.eval()(x) if is_whole_layer else layer.eval().self_attn(x, x, x, need_weights=False)
    weights = 4 * 16 * 16 + (2 * 16 * 48 if is_whole_layer else 0)
    assert (counter.products, counter.by_precision) == (1, {"fp32": 2 * 15 * weights + 4 * 3 * 5 * 5 * 16})


def test_a_large_model_is_unsupported_in_an_old_pytorch(monkeypatch):
    monkeypatch.setattr(compat, "VERSION", (2, 1))
    with pytest.raises(UnsupportedError, match="or later"):
        forward_only("llama8b")


def test_an_encoder_follows_a_cpus_autocast_in_a_pytorch_without_the_switch(monkeypatch):
    layer, x = nn.TransformerEncoderLayer(16, 2, 48, batch_first=True).eval(), torch.randn(3, 5, 16)
    with monkeypatch.context() as patch:
        patch.delattr(torch.backends, "mha")
        compat.forbid_fused_transformer("cpu")
    try:
        with torch.no_grad(), torch.autocast("cpu"), FlopCounter(torch.device("cpu")) as counter:
            layer(x)
    finally:
        torch.set_autocast_enabled(False)
    assert (counter.products > 1, set(counter.by_precision)) == (True, {"bf16"})
