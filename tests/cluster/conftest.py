"""Real servers in network namespaces. All of the hosts share this machine's cores and files."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from commands import ROOT, processes_naming, start, trainmark, wait_for

TESTBED = Path(__file__).with_name("testbed")
AWKWARD = 'it\'s a $(touch pwned) "folder"; 100%j é'


class Testbed:
    __test__ = False

    def __init__(self, folder):
        self.folder = folder
        self.variables = {
            "CLUSTER_DIR": str(folder),
            "TRAINMARK_CACHE": f"{folder}/home/cache",
            "OMP_NUM_THREADS": "1",
            # All test beds share /tmp and their host names, and so would share Open MPI's session folders.
            "OMPI_MCA_orte_tmpdir_base": f"{folder}/home",
        }

    @functools.cached_property
    def bare_site(self):
        """Its stacks `bare` and `twin` have no package, and so start at once."""
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder / "bare"], check=True)
        (self.folder / "site.toml").write_text(
            "[stacks]\nbare.python = 'bare/bin/python'\ntwin.python = 'bare/bin/python'\n"
        )
        return self.folder / "site.toml"

    def do(self, *arguments, **variables):
        environment = {**os.environ, **self.variables, **variables}
        command = [TESTBED, *map(str, arguments)]
        return subprocess.run(
            command, env=environment, cwd=self.folder, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def prefix(self, user=None):
        become = [
            "setpriv",
            "--reuid",
            user,
            "--regid",
            "65534",
            "--clear-groups",
            "env",
            f"USER={user}",
            f"LOGNAME={user}",
            f"HOME={self.folder}/home",
            f"TRAINMARK_CACHE={self.folder}/home/{user}-cache",
        ]
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        return ["env", *variables, TESTBED, "on", "head", *(become if user else [])]

    def trainmark(self, *arguments, code=0, user=None, env=None):
        done = trainmark(*arguments, prefix=self.prefix(user), cwd=self.folder / "home", env=env)
        output = done.stderr + done.stdout[:2000]
        assert done.returncode == code, output
        assert "Traceback" not in done.stderr, output
        return done

    def json(self, *arguments, **options):
        return json.loads(self.trainmark(*arguments, "--format", "json", **options).stdout)

    def start(self, *arguments):
        return start(*arguments, prefix=self.prefix(), cwd=self.folder / "home")


@contextlib.contextmanager
def running(nodes, *services, **variables):
    assert os.getuid() == 0, "the cluster tests need root"
    bed = Testbed(Path(tempfile.mkdtemp(prefix="trainmark-testbed-", dir="/tmp")))
    try:
        bed.do("up", nodes, *dict.fromkeys(os.path.realpath(path) for path in (sys.base_prefix, ROOT)))
        for service in services:
            bed.do(service, **variables)
        yield bed
    finally:
        bed.do("down")
        shutil.rmtree(bed.folder)


@pytest.fixture(scope="session")
def bed():
    with running(4, "ssh", "slurm", "oar") as bed:
        yield bed


@pytest.fixture
def bed_with_accounting():
    with running(2, "slurm", DBD="1") as bed:
        yield bed


@pytest.fixture(scope="module")
def bed_with_fabric():
    """It has a second rail, and two switches that Slurm knows of."""
    with running(4) as bed:
        for step in (["rail"], ["split", "n3", "n4"], ["ssh"], ["slurm"]):
            bed.do(*step)
        yield bed


@pytest.fixture
def folder(bed):
    """With an awkward name. After the test, nothing may still run from it, or have run because of it."""
    parent = Path(tempfile.mkdtemp(dir=bed.folder / "home"))
    (parent / AWKWARD).mkdir()
    for path in (parent, parent / AWKWARD):
        path.chmod(0o777)
    yield parent / AWKWARD
    wait_for(lambda: not processes_naming(parent), seconds=30)
    assert not [*bed.folder.glob("home/**/pwned"), *Path.home().glob("pwned")]


@pytest.fixture
def untrained(bed, folder):
    """Options for a test of hosts and jobs alone. Importing PyTorch would be most of its cost.

    The rate is the sum of the hosts' numbers, and a file `slow` in the folder makes a trial take 5 s.
    """
    command = ["sh", "-c", "test -e slow && sleep 5; hostname"]
    (folder / "suite.toml").write_text(f"[workloads.host]\ncommand = {command}\nrate_per_rank = 'n(.)'")
    return ["--suite", folder / "suite.toml", "--site", bed.bare_site, "--stack", "bare"]


@pytest.fixture(scope="session")
def stacks():
    return Path(os.environ["TRAINMARK_TEST_STACKS"])
