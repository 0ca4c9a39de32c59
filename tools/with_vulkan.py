"""Run a command with a Vulkan driver, installing lavapipe (Mesa's software driver) where one is needed.

Usage: python tools/with_vulkan.py [--testing] COMMAND...

By default a driver that is already there is used. With --testing, the command gets lavapipe 26, the
validation layer and SPIRV-Tools whatever else is installed, so that tests behave alike everywhere.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

PREFIX = Path(__file__).resolve().parent.parent / ".cache" / "vulkan"
CONDA_PACKAGES = ["mesa-lavapipe=26", "libvulkan-loader", "vulkan-validation-layers", "spirv-tools"]
# For each package manager: how it installs, the driver's packages, and those that only tests need.
SYSTEM_PACKAGES = {
    "apt-get": ("install -y", "libvulkan1 mesa-vulkan-drivers", "vulkan-validationlayers spirv-tools"),
    "dnf": ("install -y", "vulkan-loader mesa-vulkan-drivers", "vulkan-validation-layers spirv-tools"),
    "pacman": ("-S --noconfirm", "vulkan-icd-loader vulkan-swrast", "vulkan-validation-layers spirv-tools"),
    "zypper": ("install -y", "libvulkan1 libvulkan_lvp", "vulkan-validationlayers spirv-tools"),
    "apk": ("add", "vulkan-loader mesa-vulkan-swrast", "vulkan-validation-layers spirv-tools"),
    "brew": ("install", "vulkan-loader molten-vk", "vulkan-validationlayers spirv-tools"),
}


def has_driver(testing: bool) -> bool:
    environment = os.environ | ({"PUMICE_VALIDATE": "1"} if testing else {})
    probe = subprocess.run([sys.executable, "-m", "pumice", "devices"], env=environment, capture_output=True)
    return probe.returncode == 0 and (not testing or shutil.which("spirv-val") is not None)


def from_conda_forge() -> dict[str, str] | None:
    """Install into the project's cache, and return the environment that selects what is there."""
    stamp, wanted = PREFIX / ".installed", f"{PREFIX} {CONDA_PACKAGES}"
    if not (stamp.exists() and stamp.read_text() == wanted):
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None or platform.system() != "Linux":
            return None
        print(f"Installing lavapipe from conda-forge into {PREFIX}", file=sys.stderr)
        shutil.rmtree(PREFIX, ignore_errors=True)
        options = ["--yes", "--quiet", "--prefix", str(PREFIX), "--override-channels", "-c", "conda-forge"]
        if subprocess.run([conda, "create", *options, *CONDA_PACKAGES]).returncode != 0:
            return None
        stamp.write_text(wanted)
    (driver,) = (PREFIX / "share/vulkan/icd.d").glob("lvp_icd*.json")
    libraries = [str(PREFIX / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    return {
        "VK_DRIVER_FILES": str(driver),
        "VK_LAYER_PATH": str(PREFIX / "share/vulkan/explicit_layer.d"),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(PREFIX / "bin")]),
    }


def from_distribution(testing: bool) -> None:
    manager = next((name for name in SYSTEM_PACKAGES if shutil.which(name)), None)
    if manager is None:
        sys.exit("No Vulkan driver was found. Install your GPU's driver, or micromamba, and try again.")
    verb, driver, tools = SYSTEM_PACKAGES[manager]
    commands = [["apt-get", "update"]] if manager == "apt-get" else []
    commands.append([manager, *verb.split(), *driver.split(), *(tools.split() if testing else [])])
    if manager != "brew" and os.geteuid() != 0:
        line = " && ".join(f"sudo {shlex.join(command)}" for command in commands)
        sys.exit(f"Vulkan is missing, and installing it needs root. Run this, then try again:\n  {line}")
    for command in commands:
        if subprocess.run(command).returncode != 0:
            sys.exit(f"`{shlex.join(command)}` failed")


def main() -> None:
    testing = sys.argv[1:2] == ["--testing"]
    command = sys.argv[1 + testing :]
    if not command:
        sys.exit(__doc__)
    environment = {} if not testing and has_driver(testing) else from_conda_forge()
    if environment is None and not has_driver(testing):
        from_distribution(testing)
    os.execvpe(command[0], command, os.environ | (environment or {}))


if __name__ == "__main__":
    main()
