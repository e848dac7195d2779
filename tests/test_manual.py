"""Every Python example in the README and the manual runs, page by page, in an empty folder."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_a_new_method_takes_under_forty_lines():
    example = BLOCK.search((ROOT / "docs" / "new-method.md").read_text())[1]
    assert len(example.partition("problem = ")[0].strip().splitlines()) < 40


def test_the_reference_lists_every_public_name():
    import fedkeel

    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fedkeel.__all__ if not re.search(rf"fk\.{name}\b", reference)] == []
