"""`pumice.load`, for either kind of file."""

from pathlib import Path
from typing import Any

from pumice.program import saving
from pumice.vulkan import DeviceInfo


def load(path: saving.FilePath, *, device: int | str | DeviceInfo | None = None, tune: bool = False) -> Any:
    """Load a saved `Program` or `CausalLM` onto a device. `device` and `tune` are as in `compile`.

    PyTorch is needed only if part of it runs on the CPU. A file that is damaged, not Pumice's or too new
    raises `FormatError`.
    """
    with Path(path).open("rb") as file, saving.opened(file, path, device) as (contents, opened):
        if contents.language_model is None:
            return saving.program_from(contents, opened, tune)
        from pumice.llm.model import CausalLM

        return CausalLM._from_file(contents, opened, tune)
