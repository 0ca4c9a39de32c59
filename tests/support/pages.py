"""The examples in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
_IN_PROSE = re.compile(r"(?<!`)`((?:make |pip |python|spirv-dis |tools/\S+ |\.venv/|\.ci/)[^`]*)`")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands():
    """The lines of shell blocks, and the commands in prose. There, `pumice` counts only at a row's start."""
    found = []
    for page in PAGES:
        cells = re.findall(r"^\| (`pumice .*?`) \|", page.read_text(), re.MULTILINE)
        found += [line.split("#")[0].strip() for block in blocks(page, "sh") for line in block.splitlines()]
        found += [line for cell in cells for line in re.findall(r"`(.*?)`", cell)]
        found += _IN_PROSE.findall(page.read_text())
    return list(dict.fromkeys(found))
