"""What the source may not use. The layers themselves are checked by `make lint`."""

import ast
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).parents[2] / "src/pumice"
MODULES = {str(path.relative_to(SOURCE)): path.read_text() for path in sorted(SOURCE.rglob("*.py"))}
PYTORCHS = {*dir(torch.Tensor), *dir(torch.UntypedStorage), *dir(torch.ops.aten.add.Tensor)}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{x.name}".lstrip(".") for x in node.names)


def is_private(name):
    return name == "experimental" or (name.startswith("_") and not name.endswith("__"))


def private_uses(code):
    """Private parts of torch, its tensors, storages and operators. All of ATen's operators are public."""
    tree = ast.parse(code)
    paths = [*imported(tree), *(ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Attribute))]
    return [
        path
        for path in paths
        for first, *rest in [path.split(".")]
        if (first == "torch" and rest[:1] != ["ops"] and any(map(is_private, rest)))
        or (
            rest
            and is_private(rest[-1])
            and rest[-1] in PYTORCHS
            and path != f"self.{rest[-1]}"
            and first != "aten"
        )
    ]


@pytest.mark.parametrize(
    "code",
    ["from torch.utils import _pytree", "import torch.fx.experimental", "torch._C.x", "self.op._schema"],
)
def test_a_private_use_is_found(code):
    assert private_uses(code)


def test_only_compat_uses_private_parts_of_pytorch():
    others = (x for x in MODULES if x.startswith("pytorch/") and not x.startswith("pytorch/compat/"))
    assert {name: uses for name in others if (uses := private_uses(MODULES[name]))} == {}


def test_nothing_shipped_imports_mock_or_pickle():
    roots = {name: {x.partition(".")[0] for x in imported(ast.parse(code))} for name, code in MODULES.items()}
    assert [name for name in roots if roots[name] & {"unittest", "pickle"}] == []
