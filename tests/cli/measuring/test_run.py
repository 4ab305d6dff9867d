import contextlib
import gzip
import json
import math
import os
import pty
import pydoc_data.topics
import subprocess
import sys
import sysconfig
import venv

import numpy as np
import pytest
from commands import ROOT, TINY, TRAINMARK, by_workload, read_json, run_json, trainmark, write_workload
from PIL import Image

# Fails any process of the run that reaches beyond this machine.
NO_NETWORK = """
import os, sys
def refuse(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        os._exit(99)
sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, in an environment of its own that borrows only the dependencies."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    venv.create(folder / "venv")
    python = folder / "venv" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", "--no-index"]
    subprocess.run([*pip, *folder.glob("*.whl")], check=True)
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "sitecustomize.py").write_text(NO_NETWORK)
    return folder


@pytest.mark.system
@pytest.mark.long
def test_the_quick_suite_scores_from_the_wheel_without_a_network(installed, every_core):
    command = [installed / "venv" / "bin" / "trainmark", "run", "--quick", "--device", "cpu"]
    done = subprocess.run(command, cwd=installed, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("Score: ")
    assert len(done.stdout.splitlines()) <= 40
    assert max(map(len, done.stdout.splitlines())) <= 100
    assert "\x1b" not in done.stderr
    assert "[1/19] round 1" in done.stderr
    [run] = installed.glob("trainmark-runs/*")
    report = read_json("report", run)
    cases = report["cases"]
    assert (len(by_workload(report)), {case["status"] for case in cases}, report["size"]) == (
        18,
        {"ok"},
        "small",
    )
    logs = [case["weight"] * math.log(case["rate"]["value"] / case["axes"]["ranks"]) for case in cases]
    assert report["score"]["value"] == pytest.approx(math.exp(sum(logs) / 120))
    assert {"host-bound", "device-bound", "vision"} <= report["scores"][0]["subscores"].keys()
    assert len({case["threads"] for case in cases if case["workload"] == "scaling"}) == 1
    assert by_workload(report)["loader"]["evidence"]["precision"]["result"] == "not applicable"
    assert not [
        path
        for path in run.rglob("*")
        if path.is_file() and path.suffix not in (".html", ".json", ".jsonl", ".log", ".py")
    ]


@pytest.mark.system
@pytest.mark.long
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.thorough)])
def test_every_workload_runs_on_two_ranks_in_half_precision(tmp_path, precision):
    report = run_json(
        "run", *TINY, "--ranks", 2, "--precision", precision, "--quick", "--steps", 4, "--out", tmp_path
    )
    for case in report["cases"]:
        assert len(case["hosts"]) == len(case["evidence"]["distributed"]["members"]) == 2
        if case["workload"] != "loader":
            assert case["evidence"]["distributed"]["parameters_equal"]
            assert case["evidence"]["precision"]["flops"].keys() == {precision}
    assert report["score"]["modified"]


def test_the_rate_is_the_items_of_all_ranks_over_wall_time(tmp_path):
    paced = write_workload(
        tmp_path, "paced", "def loss(self, batch): time.sleep(0.02); return super().loss(batch)"
    )
    options = ["--ranks", "1,2,4096", "--steps", 5, "--rounds", 1, "--out", tmp_path / "run"]
    entry, two, many = run_json("run", paced, *TINY, *options, code=1)["cases"]
    for case, ranks in ((entry, 1), (two, 2)):
        logs = (tmp_path / "run" / case["rounds"][0]["folder"]).glob("*.jsonl")
        events = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
        seconds = max(event["value"]["window"]["seconds"] for event in events if event["event"] == "result")
        assert seconds >= 5 * 0.02
        assert case["rate"]["value"] == pytest.approx(ranks * 5 * 8 / seconds)
    assert many["status"] == "unsupported"
    assert "4096 cores" in many["reason"]


@pytest.mark.system
def test_the_examples_and_classifiers_by_name_run_as_copies(tmp_path):
    names = ["wlm", "resnet18", "spirals", "inception_v3", "googlenet", "mobilenet_v2", "lenet"]
    options = ["--copies", 2, "--quick", "--steps", 2, "--out", tmp_path]
    report = run_json("run", *names, "--suite", ROOT / "examples" / "suite.toml", *TINY, *options)
    cases = by_workload(report)
    assert [case["weight"] for case in cases.values()] == [4, 3, 1, 0, 0, 0, 0]
    assert (cases["spirals"]["unit"], cases["spirals"]["axes"]["batch"]) == ("points/s", 512)
    assert cases["inception_v3"]["evidence"]["details"]["side_pixels"] == 299
    assert cases["wlm"]["rate"]["value"] == pytest.approx(np.mean(cases["wlm"]["copy_rates"]))
    assert report["score"]["value"] > 0


@pytest.mark.system
def test_trials_start_in_fresh_interpreters_where_forking_is_unsafe(tmp_path):
    options = ["--ranks", 2, "--quick", "--out", tmp_path]
    [case] = run_json("run", "toy_reg", *TINY, *options, env={"OMP_PROC_BIND": "true"})["cases"]
    assert case["evidence"]["distributed"]["parameters_equal"]


@pytest.mark.system
def test_a_terminal_gets_a_live_display_with_time_remaining(tmp_path):
    ours, theirs = pty.openpty()
    command = [*TRAINMARK, "run", "toy_reg", *TINY, "--rounds", "2", "--seconds", "1", "--out", tmp_path]
    driver = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert b"\x1b" not in driver.communicate()[0]
    assert b" s left" in shown
    assert b"\x1b[2K" in shown


def falls(case, factor):
    part = case["evidence"]["trained"]["parts"][0]
    return part["last_loss"] < factor * part["first_loss"]


@pytest.mark.system
def test_lenet_convnet_and_vae_learn_fashion_mnist_as_idx_and_as_a_folder(tmp_path, fashion_mnist):
    pixels, labels = (
        np.frombuffer(
            gzip.decompress((fashion_mnist / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset
        )
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    for number, image in enumerate(pixels.reshape(-1, 28, 28)[:2000]):
        (tmp_path / "pictures" / str(labels[number])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "pictures" / str(labels[number]) / f"{number}.png")
    options = ["--data", fashion_mnist, "--data", "pictures", "--batch", 32, "--steps", 200, "--quick"]
    report = run_json("run", "lenet", "convnet", "vae", *TINY, *options, cwd=tmp_path)
    assert [(entry["format"], entry["items"]) for entry in report["data"]] == [
        ("idx", 60_000),
        ("folder", 2000),
    ]
    assert [comparison["other"] for comparison in report["comparisons"]] == ["pictures"] * 3
    for case in report["cases"]:
        assert case["evidence"]["details"] == {"side_pixels": 28, "channels": 1, "classes": 10}
        assert falls(case, 0.75), case["id"]


@pytest.mark.system
def test_wlm_learns_a_real_text_and_the_report_says_who_read_it(tmp_path):
    (tmp_path / "manual.txt").write_text("\n".join(pydoc_data.topics.topics.values()))
    options = ["--data", "manual.txt", "--size", "small", "--device", "cpu", "--steps", 150, "--quick"]
    options += ["--out", "run"]
    done = trainmark("run", "wlm", "toy_reg", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "was read by wlm." in done.stdout
    assert "generated input: toy_reg." in done.stdout
    assert falls(read_json("report", tmp_path / "run")["cases"][0], 0.8)
