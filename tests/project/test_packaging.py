import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_each_dependency_is_pinned_to_its_floor_or_must_get_one():
    pins = runpy.run_path(ROOT / "tools/lowest_versions.py")["pins"]
    project = {"dependencies": ["a>=1.2"], "optional-dependencies": {"more": ["b[data]<4,>=3"]}}
    pyproject = {"build-system": {"requires": ["c~=5.1"]}, "project": project}
    assert sorted(pins(pyproject)) == ["a==1.2", "b==3", "c==5.1"]
    project["dependencies"].append("d<2")
    with pytest.raises(SystemExit, match="d<2 must name one lowest version"):
        pins(pyproject)


@pytest.mark.slow
def test_the_wheel_is_pure_and_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("pumice-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = (
        "import pumice, torch; x = torch.ones(3); "
        "print(pumice.__file__, pumice.compile(torch.add, (x, x))(x, x).tolist())"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed.strip() == f"{tmp_path}/site/pumice/__init__.py [2.0, 2.0, 2.0]"
