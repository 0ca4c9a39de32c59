"""AMD's compiler without AMD's hardware: RADV builds pipelines for a chip that it is told of.

The driver reads its settings once and prints from C, so each question goes to a process running this file.
"""

import pickle
import re
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

COMPUTE_UNITS = {"navi21": 80, "gfx1100": 96}
"""Of the Radeon RX 6900 XT and RX 7900 XTX. They steer the choice of tiles, and this device reports none."""


class Usage(NamedTuple):
    vector_registers: int
    spilled_vectors: int
    spilled_scalars: int
    scratch_bytes: int

    @property
    def spills(self):
        return any(self[1:])


_LABELS = ("VGPRs", "Spilled VGPRs", "Spilled SGPRs", "Scratch size")


def capabilities(family):
    return replace(pickle.loads(_ask(family, []).stdout), cores=COMPUTE_UNITS[family], check_bounds=False)


def usages(family, kernels):
    """What each of `kernels` takes, once it is compiled."""
    printed = _ask(family, kernels).stderr.decode()
    columns = [list(map(int, re.findall(rf"^{label}: (\d+)", printed, re.MULTILINE))) for label in _LABELS]
    assert all(len(column) == len(kernels) for column in columns), printed[-2000:]
    return [Usage(*row) for row in zip(*columns, strict=True)]


def _ask(family, kernels):
    from support.drivers import using

    settings = {"RADV_FORCE_FAMILY": family, "RADV_DEBUG": "shaderstats,nocache"}
    environment = using("radv") | settings | {"PUMICE_VALIDATE": "0", "PUMICE_CACHE": "off"}
    line = [sys.executable, "-P", __file__]
    answer = subprocess.run(line, input=pickle.dumps(kernels), env=environment, capture_output=True)
    assert answer.returncode == 0, answer.stderr.decode()[-2000:]
    return answer


def _answer():
    from pumice.vulkan.context import Context
    from pumice.vulkan.physical import select
    from pumice.vulkan.pipeline import Pipelines

    _, physical = select("RADV")
    pipelines = Pipelines(Context(physical))
    for kernel in pickle.load(sys.stdin.buffer):
        pipelines.get(kernel)
    pickle.dump(physical.capabilities, sys.stdout.buffer)


if __name__ == "__main__":
    _answer()
