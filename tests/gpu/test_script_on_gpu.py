"""Unchanged scripts on the CUDA path, where Hugging Face and Lightning bring their own loss scalers."""

import re

import pytest
from script_trials import Trials

pytestmark = pytest.mark.simulated
HF = (
    "hf_trainer.py --output_dir out --fp16 --max_steps 100000 --per_device_train_batch_size 2 "
    "--gradient_accumulation_steps 2 --disable_tqdm true --save_strategy no"
)


@pytest.fixture(scope="module")
def trials(gpu, tmp_path_factory):
    with Trials(tmp_path_factory.mktemp("scripts"), env=gpu(count=2), gpus=2) as server:
        yield server


def test_a_fused_optimizers_skipped_step_is_read_from_the_device(trials):
    outcome = trials.run("loop.py half scaler fused overflows-once", precision="fp16")
    assert outcome.reason is None, outcome.log
    first = outcome.first
    assert (first.parts[0].timed_updates, first.parts[0].skipped_updates) == (12, 1)
    assert first.arithmetic[-1].by_device == {first.member.device: 5 * 2 * 4 * 32 * 32}
    assert first.member.device.startswith("GPU-")
    assert first.window.step_times.timeline[-1][0] == 12
    assert first.peak_device_bytes


def test_a_script_that_stays_on_the_cpu_is_invalid(trials):
    assert "100% of the arithmetic ran on the device cpu" in trials.run("loop.py stays-on-cpu").reason


def test_two_ranks_exchange_their_gradients_with_nccl_on_two_devices(trials):
    outcome = trials.run("loop.py ddp half scaler", steps=4, precision="fp16", ranks=2)
    assert outcome.reason is None, outcome.log
    assert len({rank.member.device for rank in outcome.measurements}) == 2
    assert outcome.first.applied["backend"] == "nccl"
    assert outcome.first.details["sent_bytes"] == {"allreduce": 4 * 2 * (32 * 32 + 32)}


@pytest.mark.thorough
@pytest.mark.parametrize("script", [HF, "lightning_trainer.py 16-mixed 1"], ids=["Trainer", "Lightning"])
def test_a_framework_trains_in_fp16_with_its_own_loss_scaler(gpu, tmp_path, script):
    with Trials(tmp_path, env=gpu(), gpus=1) as trials:  # the simulator ignores CUDA_VISIBLE_DEVICES
        outcome = trials.run(script, steps=4, precision="fp16")
    assert outcome.reason is None, outcome.log
    last_step = max(map(int, re.findall(r"step 0 (\d+)", outcome.log)))
    assert last_step == outcome.first.window.warmup_steps + 4 + 3
    assert outcome.first.details["backward_passes"] == 2
