"""Tensors that are made from numbers, at sizes and in kinds that OpInfo leaves out."""

import torch
from support.oracle import assert_same

import pumice
import pumice.eager


def made(x):
    where = {"device": x.device}
    return [
        x + torch.eye(257, **where),
        x * torch.eye(300, 257, dtype=torch.int32, **where),
        x * torch.kaiser_window(257, **where),
        x * torch.kaiser_window(257, False, 5.0, **where),
    ]


def test_large_identities_and_windows():
    x = torch.randn(257)
    assert_same(pumice.compile(made, (x,), fallback=False)(x), made(x))
    assert_same([y.cpu() for y in made(x.to("vk"))], made(x))
