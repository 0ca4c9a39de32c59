"""The README and the docs: their Python and their links, and that no command in them goes untested."""

import ast
import doctest
import re
from pathlib import Path

import pytest
from support.pages import PAGES, ROOT, blocks, commands


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python"):  # one that is no session is an excerpt of the source
        assert block.startswith(">>> ") or any(block in x.read_text() for x in (ROOT / "src").rglob("*.py"))
    examples = doctest.DocTestParser().get_doctest("\n".join(blocks(page, "python")), {}, page.name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


def test_every_command_stands_in_a_test():
    """`test_commands.py` finds those of `pumice` by itself."""
    nodes = (
        node for path in Path(__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    )
    tested = {node.value for node in nodes if isinstance(node, ast.Constant)}
    tested |= {text.split(" ARGS=")[0] for text in tested if isinstance(text, str)}
    assert [line for line in commands() if not line.startswith("pumice ") and line not in tested] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], path
