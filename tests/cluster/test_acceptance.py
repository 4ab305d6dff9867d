import tarfile

import pytest
from commands import TINY, write_workload

pytestmark = [pytest.mark.cluster, pytest.mark.alone]

# The hosts share two cores, so a step that sleeps is the only one that four can run at an even pace.
PACED = """
def loss(self, batch):
    slowed = os.path.exists(f"{os.path.dirname(__file__)}/slow-{socket.gethostname()}")
    time.sleep(0.08 if slowed else 0.05)
    return super().loss(batch)
"""
# One value of one result is off in its last bit.
CORRUPTS = """
import socket
if socket.gethostname() == "n3":
    import torch
    def tanh(x, real=torch.tanh):
        result = real(x)
        result.view(torch.int32)[0, 0] ^= 1
        return result
    torch.tanh = tanh
"""
HOSTS = ["n1", "n2", "n3", "n4"]


@pytest.fixture
def even_links(bed):
    for host in HOSTS:
        bed.do("shape", host, "400mbit")
    yield
    for host in HOSTS:
        bed.do("link", host, "up")
        bed.do("shape", host, "off")


def accept(bed, folder, **options):
    write_workload(folder, "paced", PACED)
    (folder / "suite.toml").write_text('[workloads.paced]\nworkload = "paced.py"')
    arguments = ["--suite", folder / "suite.toml", "--hosts", "n[1-4]", "--each-host", "--rounds", 3]
    arguments += ["--steps", 10]
    return bed.json("run", *TINY, *arguments, "--out", folder / "run", **options)


def test_a_healthy_set_raises_nothing(bed, folder, even_links):
    report = accept(bed, folder)
    assert report["fleet"]["bad_hosts"] == ""
    assert [(host["status"], bool(host["score"])) for host in report["fleet"]["hosts"]] == [("ok", True)] * 4
    assert len({frozenset(link["hosts"]) for link in report["fleet"]["links"]}) == 6
    assert all(0 < host["link_bytes_per_second"] < 60e6 for host in report["fleet"]["hosts"]), report["fleet"]


def test_each_bad_host_is_named_and_can_be_tested_again(bed, folder, even_links):
    (folder / "slow-n1").touch()
    bed.do("link", "n2", "down")
    (folder / "sitecustomize.py").write_text(CORRUPTS)
    bed.do("shape", "n4", "50mbit")
    report = accept(bed, folder, code=1, env={"PYTHONPATH": str(folder)})
    hosts = report["fleet"]["hosts"]
    assert [host["status"] for host in hosts] == ["slow", "failed", "wrong result", "slow link"], hosts
    assert [len(host["faults"]) for host in hosts] == [1] * 4
    assert [bool(host["score"]) for host in hosts] == [True, False, True, True]
    assert "Bad hosts (4 of 4 hosts): n[1-4]" in bed.trainmark("report", folder / "run").stdout

    (folder / "slow-n1").unlink()
    bed.do("link", "n2", "up")
    again = bed.json("run", "--resume", folder / "run", "--retry-failed", code=1)
    assert again["fleet"]["bad_hosts"] == "n4"
    assert again["earlier_attempts"][0]["hosts"] == {host["name"]: host["faults"] for host in hosts}
    for trial in report["cases"][0]["rounds"]:  # the first attempt's evidence is still there
        with tarfile.open(folder / "run" / trial["bundle"]) as bundle:
            assert f"{trial['folder']}/ending.json" in bundle.getnames()
    assert [trial["leg"] for trial in again["cases"][0]["rounds"]] == [2] * 3
