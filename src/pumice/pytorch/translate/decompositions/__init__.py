"""Pumice's own decompositions, in PyTorch's terms. Importing a file registers its operators."""

from pumice.pytorch.translate.decompositions import (
    ctc,
    exponents,
    foreach,
    histogram,
    linalg,
    polynomials,
    selecting,
    vision,
)
from pumice.pytorch.translate.decompositions.registry import DECOMPOSITIONS, decomposition_of

__all__ = [
    "DECOMPOSITIONS",
    "ctc",
    "decomposition_of",
    "exponents",
    "foreach",
    "histogram",
    "linalg",
    "polynomials",
    "selecting",
    "vision",
]
