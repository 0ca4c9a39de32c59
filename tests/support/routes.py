"""The ways to run a function of one tensor through Pumice."""

import io

import torch

import pumice
from support.oracle import assert_same


def by_dynamo(model, x, dynamic):
    torch.compiler.reset()
    return torch.compile(model, backend="pumice", dynamic=dynamic)


def by_export(model, x, dynamic):
    return pumice.compile(model, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}] if dynamic else None)


def agrees(route, dynamic, model, make):
    ours, theirs = make(), make()
    assert_same([route(model, make(), dynamic)(ours), ours], [model(theirs), theirs])


def on_vk(model, x, dynamic):
    import pumice.eager  # noqa: F401

    return lambda x: model(x.to("vk")).cpu()


def through_an_archive(exported):
    archive = io.BytesIO()
    torch.export.save(exported, archive)
    archive.seek(0)
    return torch.export.load(archive)
