"""`tools/with_vulkan.py` on machines that have no conda."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def setup(monkeypatch, tmp_path):
    spec = importlib.util.spec_from_file_location(
        "with_vulkan", Path(__file__).parents[2] / "tools/with_vulkan.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.PREFIX, module.DRIVERS, module.commands = tmp_path / "vulkan", tmp_path / "drivers", []
    module.has_driver = lambda _testing: False
    module.shutil = SimpleNamespace(which=lambda name: name if name == "apt-get" else None)
    module.subprocess = SimpleNamespace(
        run=lambda line, **_: module.commands.append(line) or SimpleNamespace(returncode=0)
    )
    monkeypatch.setattr(module.os, "execvpe", lambda _, line, __: module.commands.append(line))
    monkeypatch.setattr(module.sys, "argv", ["with_vulkan.py", "demo"])
    return module


def test_root_gets_the_distributions_driver(setup, monkeypatch):
    monkeypatch.setattr(setup.os, "geteuid", lambda: 0)
    setup.main()
    assert setup.commands[1:] == [["apt-get", "install", "-y", "libvulkan1", "mesa-vulkan-drivers"], ["demo"]]


def test_anyone_else_gets_the_command_to_run(setup, monkeypatch):
    monkeypatch.setattr(setup.os, "geteuid", lambda: 1000)
    with pytest.raises(SystemExit, match="sudo apt-get install -y libvulkan1 mesa-vulkan-drivers"):
        setup.main()
    assert setup.commands == []


def test_a_driver_that_cannot_be_installed_stops_the_command(setup, monkeypatch):
    setup.has_driver, setup.shutil.which = lambda _testing: True, lambda _name: None
    monkeypatch.setattr(setup.sys, "argv", ["with_vulkan.py", "--testing", "--driver", "swiftshader", "demo"])
    with pytest.raises(SystemExit, match="swiftshader is not installed"):
        setup.main()
    assert setup.commands == []
