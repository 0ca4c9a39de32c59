"""Loads each acceptance case from the folder on the command line, and compares it with PyTorch."""

import sys
import traceback
from pathlib import Path

import torch

import pumice
import support.reported_faults  # noqa: F401 (fills CASES)
from pumice.vulkan import instance
from support.case import CASES, compare


def seeded(name):
    """The same weights and inputs in every process."""
    torch.manual_seed(0)
    return CASES[name]()


@torch.no_grad()
def main(folder):
    torch.set_num_threads(1)
    print(pumice.devices()[0].driver)
    failed = False
    for name in CASES:
        try:
            compare(seeded(name), pumice.load(folder / f"{name}.pumice"))
            print(name)
        except Exception:
            failed = True
            print(name, traceback.format_exc(), file=sys.stderr)
    assert not instance.validation_messages, instance.validation_messages
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
