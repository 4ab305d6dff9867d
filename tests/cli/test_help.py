import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from commands import in_process

from trainmark.cli.app import app
from trainmark.cli.help import EXAMPLES

COMMANDS = typer.main.get_command(app).commands


def test_every_command_is_listed_with_its_whole_summary():
    text = " ".join(in_process("--help").stdout.split())
    for name, command in COMMANDS.items():
        assert f" {name} {command.help.splitlines()[0]}" in text


@pytest.mark.parametrize("name", ["run", "submit"])
def test_every_option_is_in_one_group(name):
    text = in_process(name, "--help").stdout
    flags = [option.opts[0] for option in COMMANDS[name].params if option.opts[0].startswith("--")]
    assert sorted(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE)) == sorted(flags)
    assert text.partition("Other options:")[2].split()[:2] == ["-h,", "--help"]


@pytest.mark.parametrize("example", [words for examples in EXAMPLES.values() for words in examples])
def test_an_example_parses(example):
    name, *arguments = shlex.split(example.replace(" --help", ""))
    assert COMMANDS[name].make_context(name, arguments).params


def test_bash_completes_commands_options_workloads_and_values(tmp_path):
    script = """
    eval "$(_TRAINMARK_COMPLETE=source_bash trainmark)"
    for line in "rep" "run --prec" "run llama8" "run --precision fp32,b"; do
        COMP_WORDS=(trainmark $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _trainmark_completion trainmark; echo "${COMPREPLY[@]}"
    done"""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env=environment, cwd=tmp_path
    )
    assert done.stdout.splitlines() == ["report", "--precision", "llama8b", "fp32,bf16"], done.stderr
