"""What Windows and macOS do differently, acted out on Linux."""

import copy
import errno
import json
import os
import platform
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.drivers import using

from pumice.archive import atomic, replacing
from pumice.vulkan import context, loader
from pumice.vulkan.binding import text
from pumice.vulkan.physical import select

# The system finds no library by its name alone.
_WITHOUT_SEARCH = """
import importlib.util, platform, sys
package = importlib.util.find_spec("vulkan").submodule_search_locations[0]
spec = importlib.util.spec_from_file_location("vulkan._vulkancache", package + "/_vulkancache.py")
declarations = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(declarations)

class Unsearching:
    ffi = declarations.ffi
    def __getattr__(self, name):
        return getattr(self.ffi, name)
    def dlopen(self, name):
        return self.ffi.dlopen(name if "/" in name else "/nowhere/" + name)

declarations.ffi = Unsearching()
import pumice
platform.system = lambda: "Darwin"
"""
_RUN_A_CHECK = """
from pumice import doctor, vulkan
assert doctor.examine(doctor.CHECKS["transfers"], vulkan.open_device()).problems == []
"""


def python(code, environment):
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(atomic.time, "sleep", lambda _: None)


def test_macos_gets_the_loader_from_a_folder_that_it_does_not_search(tmp_path):
    environment = using("lavapipe26") | {"VULKAN_SDK": str(tmp_path)}
    assert "brew install" in python(_WITHOUT_SEARCH + "pumice.devices()", environment).stderr
    mapped = Path("/proc/self/maps").read_text().split()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libvulkan.1.dylib").write_text("for another processor")
    (tmp_path / "lib/libvulkan.dylib").symlink_to(next(path for path in mapped if "/libvulkan.so" in path))
    done = python(_WITHOUT_SEARCH + _RUN_A_CHECK, environment)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("system", "place"),
    [
        ("Darwin", "/opt/homebrew/lib/libvulkan.1.dylib"),
        ("Darwin", "/usr/local/lib/libvulkan.dylib"),
        ("Windows", f"{sys.prefix}/Library/bin/vulkan-1.dll"),
        ("Linux", f"{sys.prefix}/lib/libvulkan.so.1"),
    ],
    ids=["Homebrew", "the SDK's installer", "conda on Windows", "conda on Linux"],
)
def test_the_loader_is_looked_for_where_it_is_installed(monkeypatch, system, place):
    def missing(path=None):
        if path != Path(place):
            raise OSError
        return "found"

    with monkeypatch.context() as patch:
        patch.setattr(platform, "system", lambda: system)
        patch.setattr(loader, "_import", missing)
        patch.setattr(loader, "_import_opening", missing)
        assert loader.import_binding() == "found"


def test_a_portability_driver_is_listed(tmp_path):
    """The loader hides a driver with MoltenVK's kind of manifest from an instance that does not ask."""
    environment = using("lavapipe26")
    source = Path(environment["VK_DRIVER_FILES"]).resolve()
    driver = json.loads(source.read_text())["ICD"]
    if "/" in driver["library_path"]:
        driver["library_path"] = str(source.parent / driver["library_path"])
    manifest = {"file_format_version": "1.0.1", "ICD": driver | {"is_portability_driver": True}}
    (tmp_path / "portable.json").write_text(json.dumps(manifest))
    environment["VK_DRIVER_FILES"] = str(tmp_path / "portable.json")
    listing = "import pumice; print(pumice.devices())"
    assert "llvmpipe" in python(listing, environment).stdout
    unasked = "from pumice.vulkan import instance; instance._PORTABILITY = 'none'; "
    assert "No Vulkan driver" in python(unasked + listing, environment).stderr


@pytest.mark.parametrize("offered", [set(), {"VK_KHR_portability_subset"}], ids=["conformant", "a subset"])
def test_the_portability_subset_is_enabled_where_it_is_offered(monkeypatch, offered):
    def enabled(_kind, _parent, info):
        return {text(name) for name in info.ppEnabledExtensionNames[0 : info.enabledExtensionCount]}

    physical = copy.copy(select(None)[1])
    physical.extensions = physical.extensions | offered
    monkeypatch.setattr(context, "create", enabled)
    assert {name for name in context._create_device(physical) if "portability" in name} == offered


def test_nothing_needs_what_only_posix_has():
    code = """
import concurrent.futures.thread, mmap, os, signal, sys, numpy.random, platformdirs, typer
for module, names in [
    (os, "fork register_at_fork pread preadv pwrite getuid geteuid sysconf sched_getaffinity O_CLOEXEC"),
    (mmap, "MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ PROT_WRITE"),
    (signal, "SIGALRM SIGKILL alarm setitimer pthread_sigmask"),
]:
    for name in names.split():
        delattr(module, name)
os.getuid = lambda: 1  # for platformdirs, which knows that this is Linux
sys.modules.update(dict.fromkeys(["fcntl", "readline", "resource", "termios"]))
import pumice.cli, pumice.llm.model, pumice.loading
"""
    done = python(code + _RUN_A_CHECK, using("lavapipe26"))
    assert done.returncode == 0, done.stderr


def test_output_survives_a_narrow_code_page(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PUMICE_CACHE": str(tmp_path / "軽石")}
    done = subprocess.run([sys.executable, "-m", "pumice", "cache"], env=environment, capture_output=True)
    assert done.returncode == 0 and rb"\u8efd\u77f3" in done.stdout


@pytest.mark.parametrize("refusals", [3, 99])
def test_saving_waits_a_while_for_a_file_that_is_open_elsewhere(windows, tmp_path, monkeypatch, refusals):
    target, replace, unlink, tries = tmp_path / "model.pumice", Path.replace, Path.unlink, []
    target.write_bytes(b"old")
    target.chmod(stat.S_IREAD)

    def locked(source, destination):
        tries.append(source)
        if len(tries) <= refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, destination)

    def unless_read_only(path):
        if not path.stat().st_mode & stat.S_IWRITE:
            raise PermissionError(errno.EACCES, "Access is denied")
        unlink(path)

    def save():
        with replacing(target) as file:
            file.write(b"new")

    monkeypatch.setattr(Path, "replace", locked)
    monkeypatch.setattr(Path, "unlink", unless_read_only)
    if refusals == 3:
        save()
    else:
        with pytest.raises(PermissionError, match=r"model\.pumice"):
            save()
    assert target.read_bytes() == (b"new" if refusals == 3 else b"old")
    assert list(tmp_path.iterdir()) == [target] and len(tries[0].name) <= len(target.name) + 1
