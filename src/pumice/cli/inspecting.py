"""`pumice inspect`, which needs neither a GPU nor PyTorch."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from pumice import archive
from pumice.cli import options
from pumice.cli.calling import named_inputs, named_outputs
from pumice.cli.outline import Outline
from pumice.cli.picture import page
from pumice.cli.terminal import printable
from pumice.ir import Graph, ops
from pumice.ir.control import every_value
from pumice.ir.signature import FixedLeaf, InputLeaf, OutputLeaf, SizeLeaf, Tree
from pumice.ir.types import OPAQUE
from pumice.llm.cache import Shapes
from pumice.program.files import main_entry, naming
from pumice.units import readable_bytes


def inspect(
    model: options.SavedFile,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Draw the graph, as a page for a browser.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Describe a saved program: inputs, outputs, partitions and memory.

    It checks the whole file, and needs no GPU. Kernels and activations are those of a GPU with tensor cores,
    at the sizes of the example.

    \b
    Example:
      pumice inspect model.pumice --picture graph.html
    """
    with model.open("rb") as file, naming(model), archive.read(file, keeps_weights=False) as contents:
        entry = main_entry(contents)
    outline = Outline(entry)
    facts = _facts(entry, outline) | {"file_bytes": model.stat().st_size}
    if (about := contents.language_model) is not None:
        with naming(model):
            facts |= _of_language_model(about, Shapes.of(entry))
    if picture is not None:
        with archive.replacing(picture) as drawing:
            drawing.write(page(model.name, outline.boxes).encode(errors="replace"))
    if as_json:
        options.print_json(facts)
    else:
        print(printable("\n".join(_lines(facts))))
        if picture is not None:
            print(f"\nOpen {picture.resolve().as_uri()}")


def _facts(entry: archive.Entry, outline: Outline) -> dict[str, Any]:
    graph, signature = entry.graph, entry.signature
    calls = [x.op for x in graph.values if isinstance(x.op, ops.HostCall)]
    constants = {x.op.weight for x in every_value(graph) if isinstance(x.op, ops.Constant)}
    states = set(graph.states())
    return {
        "inputs": {name: _type(leaf, graph) for name, leaf in named_inputs(signature).items()},
        "outputs": {name: _type(leaf, graph) for name, leaf in named_outputs(signature).items()},
        "sizes": {
            x.name: {"least": x.low, "most": None if x.high == math.inf else x.high, "example": x.hint}
            for x in sorted(signature.symbols, key=str)
        },
        "partitions": outline.partitions,
        "needs_torch": bool(calls),
        "weight_bytes": _bytes(constants.union(*(call.constants for call in calls))),
        "state_bytes": _bytes(states),
        "activation_bytes": outline.activation_bytes,
    }


def _of_language_model(about: archive.LanguageModel, shapes: Shapes) -> dict[str, Any]:
    """Describes a language model, leaving out its step's arguments, which no caller passes."""
    settings = {
        "max_length": shapes.capacity,
        "has_tokenizer": about.tokenizer is not None,
        "source": about.source,
    }
    return {
        "language_model": settings | {f"default {name}": value for name, value in about.generation.items()},
        "inputs": {"input_ids": "int64[batch, tokens]"},
        "outputs": {"logits": f"float32[batch, tokens, {shapes.vocabulary}]"},
        "sizes": {},
        "state_bytes": shapes.cache_bytes,
    }


def _bytes(weights: set[ops.Weight]) -> int:
    return sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights)


def _type(leaf: Tree, graph: Graph) -> str:
    if isinstance(leaf, OutputLeaf):
        type = graph.outputs[leaf.position].type
        if leaf.as_pairs:
            return str(InputLeaf(f"complex{16 * type.dtype.itemsize}", type.shape[:-1]))
        return "made on the CPU" if type == OPAQUE else str(type)
    assert isinstance(leaf, InputLeaf | SizeLeaf | FixedLeaf)
    return (
        str(leaf)
        if isinstance(leaf, InputLeaf)
        else f"int {leaf.size}"
        if isinstance(leaf, SizeLeaf)
        else repr(leaf.value)
    )


def _lines(facts: dict[str, Any]) -> list[str]:
    def span(size: dict[str, Any]) -> str:
        allowed = (
            f"at least {size['least']}" if size["most"] is None else f"{size['least']} to {size['most']}"
        )
        return f"{allowed}; {size['example']} in the example"

    def work(part: dict[str, Any]) -> str:
        if part["on"] == "CPU":
            return f"CPU: {', '.join(part['operators'])}"
        return f"GPU: {part['kernels']} kernel{'s' * (part['kernels'] != 1)}"

    memory = {"File": "file", "Weights": "weight", "State": "state", "Activations": "activation"}
    sections = {
        "Language model": facts.get("language_model", {}),
        "Inputs": facts["inputs"],
        "Outputs": facts["outputs"],
        "Dynamic sizes": {name: span(size) for name, size in facts["sizes"].items()},
        "Partitions": {str(number): work(part) for number, part in enumerate(facts["partitions"], start=1)},
        "Memory": {title: readable_bytes(facts[f"{key}_bytes"]) for title, key in memory.items()},
    }
    lines = []
    for title, rows in sections.items():
        width = max(map(len, rows), default=0)
        lines += [title, *(f"  {name:{width}}  {text}" for name, text in rows.items())] if rows else []
    return [*lines, f"It {'needs' if facts['needs_torch'] else 'runs without'} PyTorch."]
