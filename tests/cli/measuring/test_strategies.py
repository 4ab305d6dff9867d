import csv
import io
import math
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from commands import (
    ROOT,
    TINY,
    in_process,
    processes_naming,
    run_json,
    start,
    trainmark,
    wait_for,
    write_workload,
)

pytestmark = pytest.mark.system
TWO = [*TINY, "--ranks", 2, "--rounds", 1]
OWN = ROOT / "examples" / "one_message.py"
VGG_PARAMETERS = 1_650_052


def by_strategy(report, **axes):
    cases = [case for case in report["cases"] if axes.items() <= {**case["axes"], **case}.items()]
    return {case["axes"]["strategy"]: case for case in cases}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strategies") / "run"
    names = f"ddp:1,ddp-fp16,fsdp,horovod,layerwise,priority,none,{OWN}"
    return run_json(
        "run", "vgg_cifar", "seq2seq", *TWO, "--steps", 8, "--strategy", names, "--out", folder, code=1
    )


def test_every_strategy_runs_and_horovod_says_that_it_is_missing(compared):
    bad = {(case["axes"]["strategy"], case["status"]) for case in compared["cases"] if case["status"] != "ok"}
    assert bad == {("horovod", "unsupported")}
    assert "no Horovod" in by_strategy(compared)["horovod"]["reason"]
    assert {comparison["baseline"] for comparison in compared["comparisons"]} == {"ddp:1"}


def test_the_bytes_sent_are_the_gradients(compared):
    cases = by_strategy(compared, workload="vgg_cifar")
    sent = {name: case["communication"]["bytes_per_step"] for name, case in cases.items() if case["rate"]}
    whole = dict.fromkeys(["ddp:1", "layerwise", "priority", str(OWN)], 4 * VGG_PARAMETERS)
    assert sent == pytest.approx(
        {**whole, "ddp-fp16": 2 * VGG_PARAMETERS, "fsdp": 6 * VGG_PARAMETERS, "none": 0}, rel=1e-3
    )
    assert cases["ddp:1"]["evidence"]["strategy"]["model"]["bucket_bytes"] == 2**20
    assert cases["ddp:1"]["evidence"]["parameters"] == VGG_PARAMETERS


def test_strategies_reach_one_perplexity_at_equal_steps(compared):
    cases = by_strategy(compared, workload="seq2seq")
    [wanted] = cases["ddp:1"]["losses"]
    assert wanted["perplexity"]["value"] == pytest.approx(math.exp(wanted["loss"]["value"]))
    for name in ("fsdp", "layerwise", "priority"):
        [found] = cases[name]["losses"]
        assert (found["updates"], found["loss"]["value"]) == (
            8,
            pytest.approx(wanted["loss"]["value"], abs=1e-5),
        )
    assert cases["none"]["losses"][0]["loss"]["value"] != pytest.approx(wanted["loss"]["value"], abs=1e-5)


def test_none_is_marked_as_not_training_one_model(compared):
    [finding] = [finding for finding in compared["findings"] if finding["kind"] == "separate models"]
    assert finding["cases"] == [
        case["id"] for case in compared["cases"] if case["axes"]["strategy"] == "none"
    ]
    assert by_strategy(compared)["none"]["evidence"]["distributed"]["parameters_equal"] is None


def test_text_and_csv_show_the_communication(compared):
    text = in_process("report", compared["run"], "--full").stdout
    assert all(words in text for words in ("ideal rate", "network is", "Loss at equal steps", "perplexity"))
    first = next(csv.DictReader(io.StringIO(in_process("report", compared["run"], "--format", "csv").stdout)))
    assert float(first["bytes_per_step"]) == pytest.approx(4 * VGG_PARAMETERS, rel=1e-3)


def test_several_parts_rollouts_and_scaled_losses_work_and_clipping_is_reported(tmp_path):
    options = ["--strategy", "fsdp,priority", "--steps", 2, "--out", tmp_path / "run"]
    report = run_json("run", "dcgan", "minigrid", "wlmfp16", *TWO, *options)
    [finding] = [finding for finding in report["findings"] if finding["kind"] == "no overlap"]
    assert [name.split("-")[0] for name in finding["cases"]] == ["minigrid", "wlmfp16"]


HOOKS = """
import torch.distributed as dist
from trainmark.api import Strategy

class Hooks(Strategy):
    def wrap(self, module):
        for weight in module.parameters():
            weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
        return module
"""


@pytest.fixture(scope="module")
def from_files(tmp_path_factory):
    """The cases of one run of two strategy files, by the file's stem."""
    folder = tmp_path_factory.mktemp("strategy-files")
    (folder / "lazy.py").write_text(OWN.read_text().replace("dist.all_reduce(message)", "pass"))
    (folder / "hooks.py").write_text(HOOKS)
    options = ["--strategy", f"{folder}/lazy.py,{folder}/hooks.py", "--out", folder / "run"]
    cases = run_json("run", "lenet", *TWO, *options, code=1)["cases"]
    return dict(zip(("lazy", "hooks"), cases, strict=True))


def test_a_strategy_that_exchanges_too_little_is_invalid(from_files):
    assert from_files["lazy"]["status"] == "invalid"
    assert "different parameters" in from_files["lazy"]["reason"]


def test_a_strategy_that_cannot_be_stopped_gets_no_verdict(from_files):
    case = from_files["hooks"]
    assert case["status"] == "ok", case["reason"]
    assert case["communication"]["limit"] is None
    assert case["communication"]["bytes_per_step"] > 0


def test_a_strategy_file_with_a_mistake_is_refused_before_any_trial(tmp_path):
    (tmp_path / "broken.py").write_text(
        "import math\nmath.sqrt(-1)\nfrom trainmark.api import Strategy\nclass Broken(Strategy): pass\n"
    )
    done = trainmark("run", "lenet", *TWO, "--strategy", tmp_path / "broken.py", "--out", tmp_path / "run")
    assert done.returncode == 2
    assert "broken.py, line 2" in done.stderr
    assert not (tmp_path / "run").exists()


def test_the_example_script_learns_under_torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        ROOT / "examples" / "priority_script.py",
    ]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=hidden, timeout=300)
    first, *_, last = (
        float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step")
    )
    assert last < first / 20, done.stderr


def works(prefix):
    return (
        bool(shutil.which(prefix[0]))
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    )


needs_namespaces = pytest.mark.skipif(
    not os.environ.get("CI") and not works(["unshare", "--map-root-user", "--net"]),
    reason="needs user namespaces",
)
# An ordinary user, with no rights over the network, who can still read this checkout.
AS_A_USER = ["unshare", "--map-user=1234", "--map-group=1234"]
WITH_NO_NAMESPACES = ["unshare", "--map-root-user", "sh", "-c"]
WITH_NO_NAMESPACES += ['echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"', "sh"]


@needs_namespaces
@pytest.mark.parametrize("prefix", [(), AS_A_USER])
def test_a_shaped_link_carries_the_gradients_and_no_faster_than_asked(tmp_path, prefix):
    before = psutil.net_if_addrs()
    options = ["--link-rate", "none,20Mbit/s", "--steps", 2, "--out", tmp_path / "run"]
    free, shaped = run_json("run", "lenet", *TWO, *options, prefix=prefix)["cases"]
    link, window = shaped["evidence"]["link"], shaped["evidence"]["window"]
    assert link["needed_bytes"] == 2 * 2 * 4 * shaped["evidence"]["parameters"] < link["counted_bytes"]
    assert 8 * link["counted_bytes"] / 2 / window["seconds"] < 1.25 * 20e6
    assert (shaped["axes"]["link_rate"], free["evidence"]["link"]["result"]) == ("20Mbit/s", "not applicable")
    assert psutil.net_if_addrs() == before


@needs_namespaces
def test_the_bytes_reported_are_those_that_the_link_counts(tmp_path):
    options = ["--strategy", "ddp-fp16,fsdp,priority", "--link-rate", "1gbit", "--out", tmp_path / "run"]
    for case in run_json("run", "vgg_cifar", *TWO, "--steps", 4, *options)["cases"]:
        link = case["evidence"]["link"]
        assert 1 < link["counted_bytes"] / link["needed_bytes"] < 1.25, case["id"]


@needs_namespaces
def test_rows_are_reported_at_their_size_in_the_window_however_small_a_share_of_the_table(tmp_path):
    (tmp_path / "lookup.py").write_text(
        """
import torch
from trainmark.api import SGD, Part, Workload

class Lookup(Workload):
    def build(self):
        layers = torch.nn.Embedding(4000, 1024), torch.nn.Linear(1024, 1)
        self.model = Part(torch.nn.Sequential(*layers), SGD(lr=1e-4))

    def batches(self):
        return [torch.arange(count) + 100 * torch.distributed.get_rank() for count in (1, 2, 4, 16)]

    def step(self, batch, trainer):
        trainer.update(self.model, self.model(batch).square().mean())
        return 1
"""
    )
    options = [
        "--strategy=priority,priority-dense",
        "--link-rate=1gbit",
        "--steps=8",
        "--out",
        tmp_path / "run",
    ]
    case, dense = run_json("run", tmp_path / "lookup.py", *TWO, *options)["cases"]
    assert dense["communication"]["bytes_per_step"] == pytest.approx(4001 * 4096, rel=0.001)
    text = " ".join(in_process("report", tmp_path / "run", "--full").stdout.split())
    assert "model.0.weight, a step sent only the rows looked up, unless that was most rows." in text
    assert "most rows. (lookup (priority))" in text
    rows, layer, agreement = 2 * (1 + 2 + 4 + 16) / 4 * 4096, 4096, 4000
    assert case["communication"]["bytes_per_step"] == pytest.approx(rows + layer + agreement, rel=0.01)
    link = case["evidence"]["link"]
    assert 1 < link["counted_bytes"] / link["needed_bytes"] < 1.25


@needs_namespaces
def test_ranks_that_get_round_the_link_are_invalid(tmp_path):
    (tmp_path / "files.py").write_text(
        f"""
import torch, torch.distributed as dist
from trainmark.api import Strategy

class ThroughFiles(Strategy):
    def exchange(self, weights):
        torch.save([weight.grad for weight in weights], f"{tmp_path}/{{dist.get_rank()}}")
        dist.barrier()
        for weight, *both in zip(weights, *(torch.load(f"{tmp_path}/{{rank}}") for rank in (0, 1))):
            weight.grad = sum(both) / 2
        dist.barrier()
"""
    )
    options = ["--strategy", tmp_path / "files.py", "--link-rate", "1gbit", "--out", tmp_path / "run"]
    [case] = run_json("run", "vgg_cifar", *TWO, "--steps", 4, *options, code=1)["cases"]
    assert case["status"] == "invalid"
    assert "another way" in case["reason"]


@needs_namespaces
def test_shaping_says_when_it_is_not_permitted(tmp_path):
    options = ["--link-rate", "1gbit", "--out", tmp_path / "run"]
    done = trainmark("run", "lenet", *TWO, *options, prefix=WITH_NO_NAMESPACES)
    assert done.returncode == 2, done.stderr
    assert "--link-rate is not permitted here" in done.stderr


def holders(namespace):
    """The processes that are in this namespace, or hold it open."""
    links = subprocess.run(
        [
            "find",
            *(f"/proc/{pid}/{part}" for pid in psutil.pids() for part in ("ns", "fd")),
            "-printf",
            "%l\n",
        ],
        capture_output=True,
        text=True,
    )
    return links.stdout.splitlines().count(namespace)


@needs_namespaces
def test_a_killed_driver_leaves_no_namespace(tmp_path):
    note = tmp_path / "namespace"
    changes = f"""
    def loss(self, batch):
        if self.rank == 0:
            os.symlink(os.readlink("/proc/self/ns/net"), "{note}")
        time.sleep(600)
    """
    workload = write_workload(tmp_path, "stuck", changes)
    with start("run", workload, *TWO, "--link-rate", "1gbit", "--out", tmp_path / "run") as driver:
        try:
            wait_for(note.is_symlink)
            namespace = os.readlink(note)
            assert namespace != os.readlink("/proc/self/ns/net")
            assert holders(namespace)
        finally:
            driver.send_signal(signal.SIGKILL)
    wait_for(lambda: not holders(namespace) and not processes_naming(tmp_path), seconds=30)
