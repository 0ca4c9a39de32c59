"""Translations from ATen to the IR, one family a file. Importing a file registers its operators."""

from pumice.frontend.operators import (
    activations,
    arithmetic,
    comparisons,
    creation,
    indexing,
    normalization,
    pooling,
    products,
    reductions,
    views,
)

__all__ = [
    "activations",
    "arithmetic",
    "comparisons",
    "creation",
    "indexing",
    "normalization",
    "pooling",
    "products",
    "reductions",
    "views",
]
