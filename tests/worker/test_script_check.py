"""An ordinary script is refused before it runs, and every way to write a workload is let through."""

import sys

import pytest
from commands import ROOT

from trainmark.api import Strategy, Workload
from trainmark.worker import plugins
from trainmark.worker.protocol import BadInputError
from trainmark.worker.script_check import may_define_subclass

BASE = "from trainmark.api import Workload\nclass Base(Workload): pass\n"
MODULES = {
    "lab_base.py": BASE,
    "lab_api.py": "from trainmark import api",
    "lab_factory.py": BASE + "def make(module): return type('Made', (Base,), {'__module__': module})",
    "lab/__init__.py": "from .deep.bases import Base",
    "lab/deep/bases.py": "from ..cycle import Base",
    "lab/cycle.py": "import lab\nfrom lab_base import Base",
    "lab_path.py": "import sys\nsys.path.append('elsewhere')\nfrom lab_unseen import Base",
    "lab_models.py": "import torch, lab_absent\nclass Net(torch.nn.Module): pass",
    "site-packages/lab_installed/__init__.py": "from .bases import Base",
    "site-packages/lab_installed/bases.py": BASE,
    "site-packages/lab_library.py": "class Trainer: pass",
}
WORKLOADS = [
    "from trainmark.api import Workload as W\nclass A(W): pass",
    "import trainmark.api as tm\nParent = tm.Workload\nclass A(Parent): pass",
    "from trainmark.api import *\nA = type('A', (Workload,), {})",
    "from trainmark.worker.workloads.toy_reg import ToyReg\nclass A(ToyReg): pass",
    "from lab_base import Base\nclass A(Base): pass",
    "from lab_base import *\ndef make():\n  class A(Base): pass\n  return A\nA = make()",
    "from lab_api import api\nclass A(api.Workload): pass",
    "import lab_factory\nA = lab_factory.make(__name__)",
    "import lab\nclass A(lab.Base): pass",
    "from lab_installed import Base\nclass A(Base): pass",
    "from lab_path import Base\nclass A(Base): pass",
    "from lab_of_another_stack import Base\nA = type('A', (Base,), {})",
    "import importlib\nBase = importlib.import_module('lab_base').Base\nclass A(Base): pass",
    "exec(open('lab_base.py').read())\nclass A(Base): pass",
]
SCRIPTS = [
    "",
    "import torch\nnn = torch.nn\nclass Net(nn.Module): pass\nclass Deeper(Net): pass",
    "from lab_models import Net\nclass Wider(Net): pass",
    "import lab_absent, lab_library, argparse\nclass Mine(lab_library.Trainer): pass",
    "from collections import namedtuple\nclass Batch(namedtuple('Batch', 'x y')): pass",
    "'''Not yet a trainmark Workload.'''\nclass Workload(dict): pass  # from trainmark.api",
    "from trainmark.api import priority",
]


@pytest.fixture
def file(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site-packages")])
    return tmp_path / "train.py"


@pytest.mark.parametrize("source", WORKLOADS)
def test_a_workload_is_let_through_however_it_gets_its_base(file, source):
    file.write_text(source)
    assert may_define_subclass(file, "Workload")


@pytest.mark.parametrize("source", SCRIPTS)
def test_a_script_is_refused_without_being_run(file, source):
    file.write_text(f"{source}\nraise SystemExit('it trained')")
    with pytest.raises(BadInputError, match=r'was not run.*`trainmark run --script "\S*train.py ARGS"`'):
        plugins.try_class(file, Workload)
    with pytest.raises(BadInputError, match=r"no subclass of trainmark\.api\.Strategy, so it was not run"):
        plugins.try_class(file, Strategy)


def test_the_examples_are_told_apart():
    names = ("spirals.py", "priority_script.py")
    assert [may_define_subclass(ROOT / "examples" / name, "Workload") for name in names] == [True, False]
