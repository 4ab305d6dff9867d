import csv
import io
import json

import pytest
from commands import in_process
from runs import write_run

from trainmark.plan.files.suite import load_suite
from trainmark.plan.options.layering import make_plan
from trainmark.store.folder import RunFolder


def rows(*arguments, cwd):
    done = in_process("report", *arguments, "--format", "csv", cwd=cwd)
    assert done.returncode == 0, done.stderr
    return list(csv.reader(io.StringIO(done.stdout)))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for day, name in enumerate(("old/run", "new/run", "=sum"), 1):
        path = write_run(
            root / name, lambda case, number, day=day: 100 * day, workloads=["wlm", "vae"], rounds=1
        ).path
        manifest = json.loads((path / "manifest.json").read_text())
        (path / "manifest.json").write_text(
            json.dumps({**manifest, "created": f"2026-03-0{day}T10:00:00+01:00"})
        )
    assert in_process("pack", "new/run", "--output", "packed.tar.gz", cwd=root).returncode == 0
    RunFolder.create(root / "queued", make_plan({}), load_suite("classic"))
    (root / "latest").symlink_to("new/run")
    return root


def test_each_runs_own_rows_get_its_name_and_date_at_the_end(root):
    header, *first = rows("packed.tar.gz", cwd=root)
    second = rows("old/run", cwd=root)[1:]
    assert not {"run", "created"} & set(header)
    assert len(first) == len(second) == 2
    assert rows("packed.tar.gz", "old/run/", cwd=root) == [
        [*header, "run", "created"],
        *([*row, "packed.tar.gz", "2026-03-02T10:00:00+01:00"] for row in first),
        *([*row, "run", "2026-03-01T10:00:00+01:00"] for row in second),
    ]


def test_runs_of_one_name_are_told_apart_and_no_name_is_a_formula(root):
    table = rows(".", root / "new/run", "../../=sum", cwd=root / "old/run")
    assert [row[-2] for row in table[1::2]] == ["old/run", "new/run", "'=sum"]


def test_a_run_without_rows_is_named(root):
    done = in_process("report", "queued", "old/run", "--format", "csv", cwd=root)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 3)
    assert done.stderr == "queued has not begun, so it has no rows.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["old/run", "new/run"], "only with --format csv"),
        (["new/run", "latest", "--format", "csv"], "new/run and latest are the same run"),
        (["old/run", "absent", "--format", "csv"], "absent is not a run folder"),
    ],
)
def test_a_mistake_gives_no_part_of_the_table(root, arguments, message):
    done = in_process("report", *arguments, cwd=root)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
