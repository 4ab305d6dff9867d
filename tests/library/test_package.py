import subprocess
import sys

import pytest
from runs import write_run

import trainmark
from trainmark import library
from trainmark.store.worker_snapshot import copy_worker


def printed(code, *options):
    done = subprocess.run([sys.executable, *options, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_import_loads_nothing_else_and_reading_a_run_loads_no_framework(tmp_path):
    run = write_run(tmp_path / "run", lambda case, number: 100, workloads=["wlm"], rounds=1).path
    code = f"""
import sys
before = set(sys.modules)
import trainmark
print(*set(sys.modules) - before)
trainmark.load({str(run)!r})._repr_html_()
import trainmark.cli.measuring.execution
print([name for name in ("torch", "jax", "tensorflow", "numpy", "pandas") if name in sys.modules])
"""
    assert printed(code).splitlines() == ["trainmark", "[]"]


def test_every_public_name_can_be_found_and_no_other():
    assert trainmark.__all__ == library.__all__
    assert all(getattr(trainmark, name) is getattr(library, name) for name in library.__all__)
    assert set(trainmark.__all__) <= set(dir(trainmark))
    with pytest.raises(AttributeError, match="no attribute 'runs'"):
        _ = trainmark.runs


def test_a_workers_copy_says_why_it_has_no_run(tmp_path):
    copy_worker(tmp_path)
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import trainmark
try:
    trainmark.run()
except AttributeError as error:
    print(error)
"""
    assert 'if __name__ == "__main__"' in printed(code, "-I", "-B")
