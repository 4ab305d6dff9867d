"""Types the guides' commands into a shell on the testbed's head, in a copy of the checkout.

A site file's defaults make the runs small. Only what names a particular cluster is replaced.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from commands import ROOT, run_json, write_workload
from manual import GUIDES, blocks

pytestmark = pytest.mark.cluster

PLAN = "size = 'tiny'\ndevice = 'cpu'\nsteps = 2\nrounds = 1\nsuite = 'small.toml'\n"
SMALL = f"[defaults]\n{PLAN}"
OURS = {
    "--nodes 64 --gpus-per-node 8": "--nodes 2 --skip gpt,alltoall",
    'suite = "modern"\nsize = "full"': PLAN,
}
# Two steps on shared cores can be any amount slower than others, which these then report.
JUDGES_SPEED = re.compile(r"--reference|--each-host|--retry-failed")
NEEDS_A_NETWORK = re.compile(r"pip (?!.*--no-index)")


class Reader:
    def __init__(self, bed, stacks, folder):
        self.bed, self.folder = bed, folder
        self.ours = {**OURS, "/software/pytorch-2.1": f"{stacks}/old"}
        folder.mkdir()
        for name in ("src", "examples"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("Makefile", "README.md", "LICENSE", "pyproject.toml", ".gitignore"):
            shutil.copy(ROOT / name, folder)
        os.utime(folder / "pyproject.toml", (0, 0))  # so that make finds the borrowed environment up to date
        (folder / ".venv").symlink_to(sys.prefix)
        (folder / "small.toml").write_text("[workloads]\ntoy_reg = 1\n")
        (folder / "usual.toml").write_text(f"scheduler = 'slurm'\n{SMALL}")

    def type(self, line):
        variables = {"TRAINMARK_SITE": f"{self.folder}/usual.toml", "PIP_COMPILE": "0"}
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        if not NEEDS_A_NETWORK.search(line):
            environment.pop("PIP_FIND_LINKS", None)
        prefix = [] if NEEDS_A_NETWORK.search(line) else self.bed.prefix()
        done = subprocess.run(
            [*prefix, "bash", "-ec", line],
            cwd=self.folder,
            env={**environment, **variables},
            capture_output=True,
            text=True,
            timeout=1500,
        )
        said = f"{line}\n{done.stderr[-3000:]}{done.stdout[-3000:]}"
        assert done.returncode in ((0, 1) if JUDGES_SPEED.search(line) else (0,)), said
        assert not re.search("Traceback|could not be written", done.stderr), said
        return done.stdout

    def follow(self, page):
        for language, text in blocks(page):
            for theirs, ours in self.ours.items():
                text = text.replace(theirs, ours)
            if language == "toml" and (named := re.match(r"# (\w+\.toml)\n", text)):
                (self.folder / named[1]).write_text(text + SMALL * (named[1] == "site.toml"))
            for line in text.splitlines() if language == "sh" else ():
                if not line.startswith("make test "):  # which CI calls itself
                    self.type(line)
        runs = [path.parent for path in self.folder.glob("*/manifest.json")]
        runs += self.folder.glob("trainmark-runs/*")
        assert runs
        for run in runs:
            report = run_json("report", run)
            assert report["complete"], run
            # A CPU has no copies to measure, which the suite `accept` lists as not checked.
            excused = {"unsupported"} if report["acceptance"] else set()
            assert {case["status"] for case in report["cases"]} - excused == {"ok"}, run


@pytest.fixture
def reader(bed, stacks):
    with tempfile.TemporaryDirectory(dir=bed.folder / "home") as scratch:
        yield Reader(bed, stacks, Path(scratch, "clone"))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.thorough] * ("comparing" in page))
        for page in GUIDES
        if "installing" not in page
    ],
)
def test_a_guides_commands_work(reader, page):
    if "nightly" in page:  # `reference` refuses runs that vary as much as two real steps do here
        sleeps = "def loss(self, batch):\n    time.sleep(0.3)\n    return super().loss(batch)"
        write_workload(reader.folder, "steady", sleeps)
        (reader.folder / "small.toml").write_text("[workloads.steady]\nworkload = 'steady.py'\n")
    reader.follow(page)


@pytest.mark.thorough
def test_it_installs_with_no_network_alone_and_from_a_git_url(reader):
    reader.type(
        "git init -q . && git add . && git -c user.name=test -c user.email=test@localhost commit -qm all"
    )
    reader.follow("docs/installing.md")
    reader.type('offline/bin/pip install --force-reinstall --no-deps "git+file://$PWD"')
    away = f"rm -r src && cd .. && {reader.folder}/offline/bin/trainmark run --suite classic --quick"
    assert "Score: " in reader.type(away)
