import re
from pathlib import Path

import pytest

from mcu_core.stages import hooks
from mcu_core.stages.registry import registry
from tests.docs.transcripts import Transcript

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Transcript().follow(ROOT / page)
    assert (tmp_path / "out" / "c" / "model.h").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [x for x in PAGES[1:] if f"({x.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_reference_names_every_chip_and_hook():
    names = {"chips.md": registry().chips, "plugins.md": [x for x in vars(hooks) if "mcu_" in x]}
    for page, wanted in names.items():
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in wanted if f"`{name}`" not in text] == []
