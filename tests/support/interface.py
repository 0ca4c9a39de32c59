"""The public interface as plain data. Run as a script on a release, it prints what later ones must keep."""

import inspect
import json
import sys

import torch
import typer

import pumice
import pumice.eager
from pumice.cli import app

_SPECIAL = ("__call__", "__enter__", "__exit__", "__array__", "__len__")


def describe():
    """Each name's parameters, as [name, kind, default]. A name that is no function has None."""
    x = torch.ones(2)
    program = pumice.compile(torch.neg, (x,))
    profile = program.profile(x)
    results = {
        "DeviceInfo": pumice.devices()[0],
        "Report": program.report,
        "Profile": profile,
        "Profile.dispatches[0]": profile.dispatches[0],
        "Verification": pumice.verify(torch.neg, (x,)),
        "Tensor": pumice.tensor(x),
        "Program": program,
        "CausalLM": pumice.CausalLM,
    }
    found = {f"pumice.{name}": _parameters(getattr(pumice, name)) for name in pumice.__all__}
    for owner, held in results.items():
        kind = held if isinstance(held, type) else type(held)
        for name in dir(held):
            if (not name.startswith("_") or name in _SPECIAL) and not hasattr(tuple, name):
                found[f"{owner}.{name}"] = _parameters(getattr(kind, name, None))
    for name, function in vars(torch.vk).items():
        is_own = getattr(function, "__module__", None) == torch.vk.__name__
        if not name.startswith("_") and (is_own or name in getattr(torch.vk, "__all__", ())):
            found[f"torch.vk.{name}"] = _parameters(function)
    for name in pumice.__all__:
        if isinstance(kind := getattr(pumice, name), type) and issubclass(kind, Exception):
            found |= {f"{name} is a {base.__name__}": None for base in kind.__mro__[1:-2]}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"$ pumice {name}"] = None
        found |= {
            f"$ pumice {name} {flag}": [[flag, "KEYWORD_ONLY", None if x.required else _text(x.default)]]
            for x in command.params
            for flag in (*x.opts, *x.secondary_opts)
        }
    return found


def breaks(released, current):
    """What a program that was written against `released` could trip over."""
    return [name for name in released if name not in current or not _accepts(current[name], released[name])]


def _accepts(current, released):
    if released is None:
        return True
    by_position = [x for x in released if x[1].startswith("POSITIONAL")]
    added = [x for x in current or [] if x not in released]
    return (
        current is not None
        and current[: len(by_position)] == by_position
        and all(x in current for x in released)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def _parameters(function):
    if not (inspect.isfunction(function) or function is pumice.CausalLM):
        return None
    listed = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, None if x.default is x.empty else _text(x.default)] for x in listed]


def _text(default):
    return repr(getattr(default, "value", default))


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items())
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
