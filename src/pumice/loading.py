"""`pumice.load`, for either kind of file."""

from pathlib import Path
from typing import Any

from pumice.program import saving
from pumice.program.sites import DeviceChoice


def load(
    path: saving.FilePath, *, device: DeviceChoice = None, tune: bool = False, memory_limit: int | None = None
) -> Any:
    """Load a saved `Program` or `CausalLM` onto a device. The options are as in `compile`.

    PyTorch is needed only if part of it runs on the CPU. A file that is damaged, not Pumice's or too new
    raises `FormatError`.
    """
    with Path(path).open("rb") as file, saving.opened(file, path, device, memory_limit) as (contents, sites):
        if contents.language_model is None:
            return saving.program_from(contents, sites, tune)
        from pumice.llm.model import CausalLM

        return CausalLM._from_file(contents, sites, tune)
