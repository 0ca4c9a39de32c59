"""Programs and pickles of earlier releases keep working."""

import json
import pickle
from pathlib import Path

import pytest
from support import interface
from support.files import VERSION_1, EveryPrimitive
from support.oracle import assert_same

import pumice

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())
ARGS, DEVICE = ["args", "POSITIONAL_OR_KEYWORD", "()"], ["device", "KEYWORD_ONLY", "None"]


def test_every_released_name_takes_what_it_took():
    assert interface.breaks(RELEASED, interface.describe()) == []


@pytest.mark.parametrize(
    ("parameters", "is_a_break"),
    [
        ([ARGS, ["new", "KEYWORD_ONLY", "False"], DEVICE], False),
        ([ARGS, ["new", "KEYWORD_ONLY", None], DEVICE], True),
        ([["new", "POSITIONAL_OR_KEYWORD", "0"], ARGS, DEVICE], True),
        ([ARGS, ["device", "KEYWORD_ONLY", "0"]], True),
        ([ARGS], True),
        (None, True),
    ],
)
def test_what_counts_as_a_break(parameters, is_a_break):
    assert bool(interface.breaks({"f": [ARGS, DEVICE]}, {"f": parameters})) == is_a_break


def test_pickles_of_version_1():
    kept = pickle.loads(VERSION_1.with_name("version_1.pickle").read_bytes())
    arguments = EveryPrimitive.arguments(5)
    assert_same(kept["program"](*arguments), EveryPrimitive()(*arguments))
    prompt, tokens = kept["generated"]
    assert kept["language model"].generate(prompt, max_new_tokens=4, do_sample=False).tolist() == tokens
    assert isinstance(kept["error"], pumice.InputError) and kept["error"].args == ("kept",)
    for name, (result, text) in kept["results"].items():
        assert (type(result).__name__, str(result)) == (name, text)
