import re
import runpy
import shlex
import shutil
import sys

import pytest

from mcu_core.cli import run_command
from tests.docs.test_manual import ROOT, blocks


@pytest.mark.slow
def test_the_commands_give_one_layer_for_the_front_end(qemu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "docs/examples/sound", tmp_path / "sound"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for program, *arguments in map(shlex.split, blocks("docs/sound.md", "sh")[0].splitlines()):
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
        else:
            assert run_command(arguments) == 0
    assert re.search(r"spectro\S* +spectro\S* +spectro", capsys.readouterr().out)
