"""Write `pumice/spirv/opcodes.py` from Khronos's grammar, with the names that the source uses.

Usage: python tools/generate_opcodes.py GRAMMAR_FOLDER   (SPIRV-Headers' include/spirv/unified1)
"""

import json
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src" / "pumice"
TARGET = SOURCE / "spirv" / "opcodes.py"
HEADER = '''"""SPIR-V's numbers. Generated from the Khronos grammar by tools/generate_opcodes.py."""

from enum import IntEnum
'''


def enumerations(folder: Path) -> dict[str, dict[str, int]]:
    core = json.loads((folder / "spirv.core.grammar.json").read_text())
    glsl = json.loads((folder / "extinst.glsl.std.450.grammar.json").read_text())
    found = {
        "Opcode": {entry["opname"].removeprefix("Op"): entry["opcode"] for entry in core["instructions"]},
        "Glsl": {entry["opname"]: entry["opcode"] for entry in glsl["instructions"]},
    }
    for kind in core["operand_kinds"]:
        if "enumerants" in kind:
            found[kind["kind"]] = {e["enumerant"]: int(str(e["value"]), 0) for e in kind["enumerants"]}
    return found


def generate(folder: Path) -> str:
    paths = [*(SOURCE / "spirv").glob("*.py"), *(SOURCE / "kernels").rglob("*.py")]
    used = set(re.findall(r"\b([A-Z]\w+)\.([A-Z]\w+)", "".join(path.read_text() for path in paths)))
    text, known = HEADER, enumerations(folder)
    if missing := sorted(f"{kind}.{name}" for kind, name in used if name not in known.get(kind, [name])):
        sys.exit(f"The grammar in {folder} lacks {', '.join(missing)}. Is it too old?")
    for kind, members in known.items():
        lines = [f"    {name} = {number}\n" for name, number in members.items() if (kind, name) in used]
        if lines:
            text += f"\n\nclass {kind}(IntEnum):\n{''.join(lines)}"
    return text


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    TARGET.write_text(generate(Path(sys.argv[1])))
