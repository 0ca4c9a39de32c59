"""What to install on this system to get Vulkan."""

import platform

_LINUX_PACKAGES = {
    "debian": "sudo apt-get install libvulkan1 mesa-vulkan-drivers",
    "fedora": "sudo dnf install vulkan-loader mesa-vulkan-drivers",
    "rhel": "sudo dnf install vulkan-loader mesa-vulkan-drivers",
    "arch": "sudo pacman -S vulkan-icd-loader vulkan-radeon vulkan-intel vulkan-swrast",
    "suse": "sudo zypper install libvulkan1 libvulkan_radeon libvulkan_intel libvulkan_lvp",
    "alpine": "sudo apk add vulkan-loader mesa-vulkan-ati mesa-vulkan-intel mesa-vulkan-swrast",
}


def installation_advice() -> str:
    system = platform.system()
    if system == "Windows":
        return "Install the current graphics driver from AMD, Intel or NVIDIA: each includes Vulkan."
    if system == "Darwin":
        return "Install MoltenVK and the loader: brew install molten-vk vulkan-loader"
    command = next((_LINUX_PACKAGES[name] for name in _distributions() if name in _LINUX_PACKAGES), None)
    mesa = (
        f"run `{command}`"
        if command
        else "install your distribution's Vulkan loader and Mesa's Vulkan drivers"
    )
    return (
        f"For AMD and Intel GPUs, or to run without a GPU, {mesa}. "
        "NVIDIA's own driver includes Vulkan; in a container, set NVIDIA_DRIVER_CAPABILITIES=all."
    )


def _distributions() -> list[str]:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return []
    return [release["ID"], *release.get("ID_LIKE", "").split()]
