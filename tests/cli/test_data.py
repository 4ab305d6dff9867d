import json
import signal

import pytest
from commands import (
    ROOT,
    TINY,
    by_workload,
    in_process,
    processes_naming,
    run_json,
    start,
    trainmark,
    wait_for,
    write_workload,
)

from trainmark.errors import TaskBugError
from trainmark.worker.data import pagecache

ONCE = [*TINY, "--rounds", 1]
READS_IMAGES = """
reads = "images"

def batches(self):
    from trainmark.worker.data.formats.folder import FolderReader
    read = FolderReader.read
    FolderReader.read = lambda *arguments: time.sleep({read_seconds}) or read(*arguments)
    return self.open_images(4, channels=1)

def loss(self, batch):
    time.sleep({step_seconds})
    return self.model(batch[0].flatten(1) / 255).square().mean()

def step(self, batch, trainer):
    trainer.update(self.model, self.loss(batch))
    return self.batch
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "my set"
    made = run_json("data", "make", folder, "--images", 400, "--classes", 3, "--side", 96)
    assert (made["items"], list(made["classes"].values())) == (400, [134, 133, 133])
    return folder


@pytest.mark.system
def test_info_shows_what_convert_wrote_and_names_what_it_left_out(tmp_path):
    run_json("data", "make", tmp_path / "set", "--gigabytes", 0.002, "--classes", 2)
    files = sorted((tmp_path / "set").glob("*/*"))
    assert sum(path.stat().st_size for path in files) == pytest.approx(2e6, rel=0.15)
    files[0].write_bytes(files[0].read_bytes()[:5000])
    assert f"{files[0]}: image file is truncated" in " ".join(
        trainmark("data", "info", tmp_path / "set").stdout.split()
    )
    written = run_json("data", "convert", tmp_path / "set", tmp_path / "new", "--to", "LMDB")
    found = run_json("data", "info", tmp_path / "new")
    assert (list(written["unreadable"]), found["format"], found["items"]) == (
        [str(files[0])],
        "lmdb",
        len(files) - 1,
    )
    assert (found["classes"], found["sizes"]) == (written["classes"], written["sizes"])


def test_an_existing_target_is_left_alone(photos):
    done = in_process("data", "make", photos)
    assert done.returncode == 2
    assert "exists already" in done.stderr
    assert len([*photos.glob("*/*")]) == 400


@pytest.mark.system
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 3), (signal.SIGKILL, -9)])
def test_an_interrupted_command_leaves_nothing(tmp_path, number, code):
    with start("data", "make", tmp_path / "set", "--images", 10**6, "--to", "shards") as command:
        try:
            wait_for(lambda: [*tmp_path.glob(".*/*/*.tar")])
            refused = trainmark("data", "info", next(tmp_path.glob(".*/*")))
        finally:
            command.send_signal(number)
            command.communicate()
    wait_for(lambda: not processes_naming(tmp_path), seconds=30)
    assert command.returncode == code
    assert [*tmp_path.iterdir()] == []
    assert "interrupted" in refused.stderr


def test_a_missing_library_names_its_package(tmp_path, photos):
    (tmp_path / "h5py.py").write_text("raise ModuleNotFoundError(name='h5py')")
    done = trainmark(
        "data",
        "convert",
        photos,
        tmp_path / "new",
        "--to",
        "hdf5",
        env={"PYTHONPATH": f"{tmp_path}:{ROOT}/src"},
    )
    assert done.returncode == 2, done.stderr
    assert "pip install h5py" in done.stderr


@pytest.mark.system
def test_a_slowed_reader_is_input_bound_and_a_heavy_model_is_not(tmp_path, photos):
    slowed = write_workload(tmp_path, "slowed", READS_IMAGES.format(read_seconds=0.05, step_seconds=0))
    heavy = write_workload(tmp_path, "heavy", READS_IMAGES.format(read_seconds=0, step_seconds=0.2))
    report = run_json("run", slowed, heavy, *ONCE, "--steps", 5, "--data", photos, "--out", tmp_path / "run")
    cases = by_workload(report)
    [finding] = [finding for finding in report["findings"] if finding["kind"] == "input-bound"]
    assert (finding["cases"], cases["slowed"]["input"]["slowest_stage"]) == (
        [cases["slowed"]["id"]],
        "reading",
    )
    assert "The slowest stage is reading." in finding["message"]


@pytest.mark.system
def test_synthetic_trains_the_same_model_with_no_input_and_each_loader_is_a_case(tmp_path, photos):
    options = ["--data", photos, "--data", "synthetic", "--loader", "fast,stock,gpu"]
    options += ["--out", tmp_path / "run"]
    cases = run_json("run", "convnet", *ONCE, *options, code=1)["cases"]
    assert [case["status"] for case in cases] == ["ok", "ok", "unsupported", "ok", "ok", "unsupported"]
    assert [case["input"] and case["input"]["decoder"] for case in cases[:4]] == [
        "simplejpeg",
        "pillow",
        None,
        None,
    ]
    assert (cases[3]["data_wait"], cases[3]["evidence"]["details"]["classes"]) == (0, 3)
    assert "read from" in in_process("report", tmp_path / "run", "--full").stdout


@pytest.mark.system
def test_cold_reads_come_from_storage_in_every_format(tmp_path, photos):
    data = ["--data", photos]
    for form in ("lmdb", "hdf5", "shards"):
        run_json("data", "convert", photos, tmp_path / form, "--to", form)
        data += ["--data", tmp_path / form]
    warm, cold = (
        run_json("run", "loader", *ONCE, "--steps", 150, *data, *more, "--out", tmp_path / f"run{len(more)}")
        for more in ([], ["--cold"])
    )
    shares = [[case["input"]["storage_share"] for case in report["cases"]] for report in (warm, cold)]
    if pagecache.counts_reads(str(tmp_path)) and not is_in_memory(tmp_path):
        assert max(shares[0]) < 0.1 < 0.7 < min(shares[1]), json.dumps(shares)
    else:
        assert "not cold" in [finding["kind"] for finding in cold["findings"]]


def is_in_memory(folder):
    (folder / "probe").write_bytes(bytes(1 << 20))
    pagecache.begin_cold(str(folder))
    pagecache.evict(str(folder / "probe"))
    before = pagecache.storage_bytes()
    (folder / "probe").read_bytes()
    return pagecache.storage_bytes() == before


@pytest.mark.system
def test_over_one_corrupt_image_in_a_hundred_is_invalid(tmp_path):
    run_json("data", "make", tmp_path / "set", "--images", 20, "--side", 32)
    (bad := next((tmp_path / "set").glob("*/*"))).write_text("broken")
    options = ["--steps", 10, "--data", tmp_path / "set", "--ranks", 2, "--out", tmp_path / "run"]
    [case] = run_json("run", "lenet", *ONCE, *options, code=1)["cases"]
    assert case["status"] == "invalid"
    assert str(bad) in case["reason"]


@pytest.mark.parametrize(
    ("fault", "details"),
    [("{}['key']", "KeyError: 'key'"), ("import os; os.abort()", "killed by SIGABRT")],
)
def test_a_bug_shows_its_traceback_and_is_not_the_users_error(tmp_path, monkeypatch, fault, details):
    (tmp_path / "h5py.py").write_text(
        f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{fault}"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT}/src")
    with pytest.raises(TaskBugError, match=rf'(?s)h5py\.py", line 2.*{details}'):
        in_process("data", "make", tmp_path / "new", "--images", 1, "--to", "hdf5")
