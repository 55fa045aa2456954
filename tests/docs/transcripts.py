"""Runs the code blocks of a page, and compares what they print with what the page shows.

- In an `sh` block, each command must succeed.
- In a `console` block, each `$ command` must print the lines below it, and fail if they say so.
- A `python` block must print the `text` block that follows at once, if there is one.
- Other blocks, such as `bash`, do not run.

A line of `...` stands for any lines. Words must be equal. Numbers may differ, since they move with
every better kernel: `REFRESH=1 pytest tests/docs` writes the present ones into the pages.
"""

import contextlib
import io
import re
import runpy
import shlex
import subprocess
import textwrap

from mcu_core.cli import run_command

_BLOCK = re.compile(r"^```(sh|console|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.S | re.M)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
_NUMBER = r"(?<![A-Za-z_\d])-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?"
_GAP = re.compile(r"^( *\.\.\.\n)", re.M)
_WIDTH = 100


class Transcript:
    """One reader's way through a page, in the current folder."""

    def __init__(self, refresh=False, stand_ins=None):
        """`stand_ins` maps an argument, such as a board's address, to a context that gives ours."""
        self.refresh, self.stand_ins, self.variables = refresh, stand_ins or {}, {}

    def follow(self, page):
        text = page.read_text()
        assert _BLOCK.search(text), f"{page} has nothing to run"
        present = _BLOCK.sub(self._block, text)
        if self.refresh:
            page.write_text(present)

    def _block(self, block):
        language, code, shown = block.groups()
        if language == "console":
            return block[0].replace(code, _COMMAND.sub(self._command, code))
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                status, printed = self.run(line)
                assert status == 0, f"{line}\n{printed}"
            return block[0]
        with _captured() as printed:
            exec(code, self.variables)
        if shown is None:
            return block[0]
        return f"```python\n{code}```\n\n```text\n{self._compared(shown, printed.getvalue())}```\n"

    def _command(self, command):
        line, shown = command.groups()
        status, printed = self.run(line.replace("\\\n", " "))
        shown = self._compared(shown, printed)
        assert bool(status) == bool(re.search("^(error|FAIL):", shown, re.M)), f"{line}\n{printed}"
        return f"$ {line}\n{shown}"

    def run(self, line):
        """The exit status and the output. mcuflow and scripts run here, to import torch once."""
        with contextlib.ExitStack() as stack:
            for argument, stand_in in self.stand_ins.items():
                if argument in line:
                    line = line.replace(argument, stack.enter_context(stand_in()))
            program, *arguments = shlex.split(line, comments=True)
            printed, status = stack.enter_context(_captured()), 0
            if program == "mcu":
                status = run_command(arguments)
            elif program == "python":
                runpy.run_path(*arguments, run_name="__main__")
            else:
                done = subprocess.run(line, shell=True, capture_output=True, text=True)
                return done.returncode, done.stdout + done.stderr
            return status, printed.getvalue()

    def _compared(self, shown, printed):
        present = with_present_numbers(shown, printed)
        assert present is not None or self.refresh, f"The page has:\n{shown}\nNot:\n{printed}"
        return _wrapped(_tidied(printed)) if present is None else present


def with_present_numbers(shown, printed):
    """`shown` with the numbers of `printed`, or None if their words differ."""
    parts = _GAP.split(shown)
    pattern = r"(?:.*\n)*?".join(f"({_lines_like(part)})" for part in parts[::2])
    if not (match := re.fullmatch(pattern, _tidied(printed))):
        return None
    parts[::2] = map(_wrapped, match.groups())
    return "".join(parts)


def _lines_like(text):
    words = (_NUMBER.join(map(re.escape, re.split(_NUMBER, word))) for word in text.split())
    pattern = r"\s+".join(words)
    return rf" *{pattern}\n" if pattern else ""


def _tidied(printed):
    """Without the empty lines and rules around tables."""
    return "".join(f"{line.rstrip()}\n" for line in printed.splitlines() if line.strip(" ─"))


def _wrapped(text):
    """Long sentences are folded, as a terminal would. Rows of tables start with a space."""
    fold = textwrap.TextWrapper(_WIDTH, break_on_hyphens=False, break_long_words=False).fill
    return "".join(f"{x if x.startswith(' ') else fold(x)}\n" for x in text.splitlines())


@contextlib.contextmanager
def _captured():
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        yield printed
