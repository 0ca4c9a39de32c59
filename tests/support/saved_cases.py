"""Loads each acceptance case from the folder on the command line, and compares it with PyTorch."""

import sys
import traceback
from pathlib import Path

import torch
from torch._higher_order_ops import scan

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


class Decisions(torch.nn.Module):
    """What version_2_decisions.pumice holds: control flow, a size from data, and sequential primitives."""

    def forward(self, a, z):
        y = torch.cond(a.sum() > 0, lambda a: a * 2, lambda a: a.flip(0) * 3, (a,))
        (y,) = torch.while_loop(lambda y: y.abs().sum() < 50, lambda y: (y * 2,), (y,))
        _, sums = scan(lambda total, row: (total + row, total * 0.5), torch.zeros(3), y)
        solved = torch.linalg.solve(a, y), torch.linalg.qr(a).R, torch.linalg.eigvalsh(a)
        return sums, z[z.real > 0] * 1j, solved

    @staticmethod
    def arguments(sign):
        a = sign * torch.tensor([[4.0, 1, 0], [2, 5, 1], [0, -1, 3]])
        return a, sign * torch.tensor([1 + 2j, -3j - 1, 2])
