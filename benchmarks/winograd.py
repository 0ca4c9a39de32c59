"""Winograd's F(2x2, 3x3), written in PyTorch and compiled by Pumice, beside Pumice's own convolution.

Its sixteen matmuls are also timed alone: no fusion of the transforms could take less.
"""

import argparse
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from measuring import median_ms, relative_error, resident_call
from torch import Tensor, nn

import pumice

LAYERS = [(2, 64, 320), (2, 32, 640), (2, 16, 1280), (1, 128, 512), (1, 256, 256), (32, 14, 256)]
"""Images, side and channels, from Stable Diffusion's UNet and VAE, and from ResNet-50."""
_TINY = [(1, 8, 64)]
_FILTER_TRANSFORM = [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]
_QUEUED = 20


class Direct(nn.Module):
    """Like `Winograd`, it takes and gives channels last, and pads by one."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x.movedim(-1, 1), self.weight, padding=1).movedim(1, -1)


class Matmuls(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        g = torch.tensor(_FILTER_TRANSFORM, dtype=torch.float64)
        transformed = torch.einsum("ai,bj,ocij->aboc", g, g, weight.double())
        self.weight = nn.Parameter(transformed.flatten(0, 1).to(weight.dtype).contiguous())

    def forward(self, tiles: Tensor) -> Tensor:
        return tiles @ self.weight.mT


class Winograd(nn.Module):
    """For an even side. The transforms are computed in float32, and stored in the input's type."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.matmuls = Matmuls(weight)

    def forward(self, x: Tensor) -> Tensor:
        tiles = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 4, 2).unfold(2, 4, 2).movedim((-2, -1), (0, 1))
        tiles = _along_both(lambda a, b, c, d: [a - c, b + c, c - b, b - d], tiles)
        sums = self.matmuls(tiles.reshape(16, -1, x.shape[-1])).view(*tiles.shape[:-1], -1)
        pixels = _along_both(lambda a, b, c, d: [a + b + c, b - c - d], sums)
        return pixels.permute(2, 3, 0, 4, 1, 5).reshape(*x.shape[:-1], -1)


def _along_both(transform: Callable[..., list[Tensor]], tiles: Tensor) -> Tensor:
    down = torch.stack(transform(*tiles.float().unbind(0)))
    return torch.stack(transform(*down.unbind(1)), 1).to(tiles.dtype)


def layer_row(images: int, side: int, channels: int, dtype: torch.dtype, repeats: int) -> str:
    weight = (torch.randn(channels, channels, 3, 3) / math.sqrt(9 * channels)).to(dtype)
    x = torch.randn(images, side, side, channels).to(dtype)
    tiles = torch.randn(16, images * side**2 // 4, channels).to(dtype)
    work = [(Direct(weight), x), (Winograd(weight), x), (Matmuls(weight), tiles)]
    programs = [(pumice.compile(layer, (given,), fallback=False), given) for layer, given in work]
    exact = Direct(weight.double())(x.double())
    errors = [f"{relative_error(program(x), exact):.1e}" for program, _ in programs[:2]]
    times = [f"{1000 * median_ms(resident_call(*call, repeats=repeats)) / repeats:,.0f}" for call in programs]
    return f"| {images}x{side}x{side}x{channels} | {' | '.join(times + errors)} |"


def hard_pixels(dtype: torch.dtype) -> list[str]:
    """What an identity filter makes of a pixel beside a large one, and a box filter of an infinite one."""
    filters = torch.cat([F.pad(torch.ones(1, 1, 1, 1), (1, 1, 1, 1)), torch.ones(1, 1, 3, 3)]).to(dtype)
    x = torch.zeros(2, 2, 2, 1, dtype=dtype)
    x[0, 0, 0], x[0, 0, 1], x[1, 0, 0] = 0.1, 1000, math.inf
    results = [pumice.compile(kind(filters), (x,), fallback=False)(x) for kind in (Direct, Winograd)]
    return [f"{y[0, 0, 0, 0].item():.6g} and {y[1, 0, 0, 1].item():.6g}" for y in results]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--float32", action="store_true", help="instead of half")
    parser.add_argument("--tiny", action="store_true", help="a small size, to try the script")
    given = parser.parse_args()
    dtype = torch.float32 if given.float32 else torch.float16
    torch.manual_seed(0)
    print(f"{pumice.devices()[0].name}\n")
    print("| Input | Direct, µs | Winograd | Its matmuls alone | Direct's error | Winograd's error |")
    print("| --- " * 6 + "|")
    for layer in _TINY if given.tiny else LAYERS:
        print(layer_row(*layer, dtype, 1 if given.tiny else _QUEUED), flush=True)
    direct, winograd = hard_pixels(dtype)
    print(f"\n0.1 beside 1,000, and infinity, give {direct} directly, and {winograd} by Winograd.")


if __name__ == "__main__":
    main()
