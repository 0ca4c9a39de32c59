import json
import os
import pty
import subprocess
import sys
from dataclasses import replace

import pytest

import pumice
from pumice.vulkan import advice, physical

NO_DRIVER = {"VK_DRIVER_FILES": "/no/such/driver.json", "VK_ICD_FILENAMES": "/no/such/driver.json"}


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )


def test_the_command_lists_devices():
    first = pumice.devices()[0]
    assert first.name in python("-m", "pumice", "devices").stdout
    assert (
        json.loads(python("-m", "pumice", "devices", "--json").stdout)[0]["memory_bytes"]
        == first.memory_bytes
    )


def test_without_a_driver_the_error_says_what_to_install():
    result = python("-m", "pumice", "devices", **NO_DRIVER)
    assert result.returncode == 1
    assert result.stderr.startswith("pumice: No Vulkan d")
    assert advice.installation_advice() in result.stderr


def test_without_a_loader_the_import_works_and_the_first_use_explains():
    code = (
        "import sys, pumice, _cffi_backend\n"
        "assert not {'torch', 'vulkan'} & set(sys.modules)\n"
        "class NoLoader:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'vulkan': raise OSError('no loader')\n"
        "sys.meta_path.insert(0, NoLoader())\n"
        "pumice.tensor([1])"
    )
    assert "DeviceError: The Vulkan loader is not installed" in python("-c", code).stderr


@pytest.mark.parametrize(
    ("system", "release", "expected"),
    [
        ("Linux", {"ID": "linuxmint", "ID_LIKE": "ubuntu debian"}, "apt-get install libvulkan1"),
        ("Linux", {"ID": "fedora"}, "dnf install vulkan-loader"),
        ("Linux", {"ID": "nixos"}, "your distribution's Vulkan loader"),
        ("Darwin", {}, "brew install molten-vk"),
        ("Windows", {}, "graphics driver"),
    ],
)
def test_the_advice_fits_the_system(monkeypatch, system, release, expected):
    monkeypatch.setattr(advice.platform, "system", lambda: system)
    monkeypatch.setattr(advice.platform, "freedesktop_os_release", lambda: release)
    assert expected in advice.installation_advice()


def test_a_software_device_says_so_once_and_exits_cleanly():
    result = python(
        "-W", "always", "-c", "import pumice; kept = pumice.tensor([1]), pumice.tensor([2]).clone()"
    )
    assert result.returncode == 0
    assert result.stderr.count("is a software Vulkan device") == (pumice.devices()[0].kind == "software")
    assert "VUID" not in result.stderr


def test_a_gpu_comes_before_a_software_device(monkeypatch):
    template = pumice.devices()[0]

    class Fake:
        usable = True

        def __init__(self, kind):
            self.kind = kind

        def describe(self, index):
            return replace(template, index=index, kind=self.kind)

    monkeypatch.setattr(physical, "listed", lambda *_: ["software", "integrated", "discrete"])
    monkeypatch.setattr(physical, "PhysicalDevice", Fake)
    assert [info.kind for info in physical._discover.__wrapped__()] == ["discrete", "integrated", "software"]


def test_choosing_a_device(monkeypatch):
    first = pumice.devices()[0]
    for choice in 0, "0", first, first.name[1:7].upper():
        assert pumice.tensor([1], device=choice).device == first
    with pytest.raises(pumice.DeviceError, match=r"device=99 matches no .* are 0: "):
        pumice.tensor([1], device=99)
    monkeypatch.setenv("PUMICE_DEVICE", "abacus")
    with pytest.raises(pumice.DeviceError, match="PUMICE_DEVICE='abacus'"):
        pumice.tensor([1])


@pytest.mark.slow
def test_progress_shows_on_a_terminal_only():
    code = "import torch, pumice; pumice.compile(torch.nn.Linear(4, 4), (torch.ones(2, 4),))"
    code = f"import pumice.program.progress as p; p.QUIET_SECONDS = 0; {code}"
    ours, theirs = pty.openpty()
    child = subprocess.Popen([sys.executable, "-c", code], stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123 (ends at hang-up)
        while chunk := terminal.read(4096):
            shown += chunk
    assert child.wait() == 0
    assert b"Pumice: Capturing the model" in shown
    assert "Pumice:" not in python("-c", code).stderr
