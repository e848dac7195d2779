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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def resolves(file, anchor):
        target = page.parent / (file or page.name)
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not resolves(*link)] == []


def test_the_readme_leads_to_every_page_and_the_source_names_no_other():
    def named(*files):
        return {name for file in files for name in re.findall(r"docs/([\w-]+\.md)", file.read_text())}

    pages = {page.name for page in PAGES[1:]}
    assert named(PAGES[0]) == pages
    assert named(ROOT / "Makefile", *ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")) <= pages


def test_a_new_method_takes_under_forty_lines():
    example = BLOCK.search((ROOT / "docs" / "new-method.md").read_text())[1]
    assert len(example.partition("problem = ")[0].strip().splitlines()) < 40


def test_the_reference_lists_every_public_name():
    import fedkeel

    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fedkeel.__all__ if not re.search(rf"fk\.{name}\b", reference)] == []
