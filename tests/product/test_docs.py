"""The README and the docs: their Python, their commands and their links."""

import doctest
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import succeeds
from support.language import save_chat_model, small

import pumice

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(program):
    """Those in shell blocks, and in the first column of a table."""
    found = []
    for page in PAGES:
        cells = re.findall(r"^\| (`.*?`) \|", page.read_text(), re.MULTILINE)
        found += [line for block in blocks(page, "sh") for line in block.splitlines()]
        found += [line for cell in cells for line in re.findall(r"`(.*?)`", cell)]
    lines = (tuple(shlex.split(line, comments=True)) for line in found if line.startswith(f"{program} "))
    return list(dict.fromkeys(lines))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in blocks(page, "python"):  # one that is no session is an excerpt of the source
        assert block.startswith(">>> ") or any(block in x.read_text() for x in (ROOT / "src").rglob("*.py"))
    examples = doctest.DocTestParser().get_doctest("\n".join(blocks(page, "python")), {}, page.name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the commands name."""
    folder, model, x = tmp_path_factory.mktemp("docs"), torch.nn.Linear(8, 8), torch.randn(2, 8)
    torch.export.save(torch.export.export(model, (x,)), folder / "model.pt2")
    pumice.export(model, (x,), folder / "model.pumice")
    np.save(folder / "x.npy", x.numpy())
    save_chat_model(chatty := small("llama"), folder / "chat")
    chatty.name_or_path = str(folder / "chat")
    pumice.CausalLM(chatty, 24).save(folder / "lm.pumice")
    return folder


@pytest.mark.parametrize("line", commands("pumice"), ids=" ".join)
def test_the_commands(line, files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setenv("PUMICE_CACHE", str(files / "cache") if "cache" in line else "off")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    succeeds(*line[1:])


@pytest.mark.parametrize("line", commands("make"), ids=" ".join)
def test_the_targets_exist_and_so_do_their_scripts(line):
    planned = subprocess.check_output(
        [*line, "--dry-run", "--old-file=.venv/.installed"], cwd=ROOT, text=True
    )
    assert planned and all((ROOT / script).exists() for script in re.findall(r"\S+\.py\b", planned))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], path
