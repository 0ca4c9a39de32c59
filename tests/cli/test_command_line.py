import json
import zipfile
from html.parser import HTMLParser

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers as hf
from support.commands import command, fails, succeeds
from support.files import VERSION_1, EveryPrimitive, python_without
from support.oracle import through_the_cpu
from torch import nn

import pumice
from pumice import cli

pytestmark = pytest.mark.filterwarnings("ignore:Pumice runs these operators")


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 6), nn.Linear(6, 6)

    def forward(self, x, ids):
        return self.linear(x + self.table(ids)).relu()


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("mes modèles"), Scorer()
    rows = {0: torch.export.Dim("rows", max=50)}
    exported = torch.export.export(model, (torch.randn(4, 6), torch.arange(4)), dynamic_shapes=(rows, rows))
    torch.export.save(exported, folder / "é a.pt2")
    assert "é a.pumice" in succeeds("export", folder / "é a.pt2", "--no-fallback")
    x, ids = torch.randn(3, 6), torch.tensor([8, 0, 2])
    return folder / "é a.pumice", x.numpy(), ids.numpy(), model(x, ids).detach().numpy()


@pytest.mark.parametrize("name", [x.name or x.callback.__name__ for x in cli.app.registered_commands])
def test_each_command_has_help_with_an_example(name):
    assert f"pumice {name}" in succeeds(name, "--help").partition("xample")[2]


def test_the_help_says_that_an_archive_must_be_trusted():
    assert all("you trust" in " ".join(succeeds(name, "--help").split()) for name in ("export", "verify"))


def test_the_version():
    assert succeeds("--version") == f"pumice {pumice.__version__}\n"


def test_entries_that_no_input_needs_are_not_read(scorer, tmp_path, monkeypatch):
    model, x, ids, expected = scorer
    monkeypatch.chdir(tmp_path)
    np.savez("named.npz", x=x, ids=ids, settings={"rate": 0.1})
    np.savez("in order.npz", x, ids, settings={"rate": 0.1})
    with zipfile.ZipFile("named.npz", "a") as archive:
        archive.writestr("notes.txt", "café".encode("latin-1"))
        archive.writestr("cut.npy", b"\x93NUMPY\x01")
    scales = torch.ones(2).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(
        {"x": torch.tensor(x), "ids": torch.tensor(ids), "s": scales}, "a.safetensors"
    )
    for inputs in ["named.npz"], ["in order.npz"], ["a.safetensors"], ["x=named.npz", "ids=a.safetensors"]:
        succeeds("run", model, *inputs, "-o", "y.npy")
        np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-5)
        (tmp_path / "y.npy").unlink()
    np.savez("objects.npz", x=x, ids={"rate": 0.1})
    safetensors.torch.save_file({"s": scales}, "scales.safetensors")
    fails("Cannot read ids in objects.npz", "run", model, "objects.npz")
    fails("'F8_E4M3' is unknown", "run", model, "x=scales.safetensors", "ids=named.npz")
    fails("no input s;", "run", model, "named.npz", "scales.safetensors")


def test_names_from_a_file_do_not_command_the_terminal(tmp_path):
    pumice.export(lambda x: {"a\x1b[2J": -x}, (torch.ones(1),), model := tmp_path / "m.pumice")
    np.save(tmp_path / "x.npy", np.ones(1))
    for args in ("inspect", model), ("run", model, tmp_path / "x.npy"):
        assert "a\\x1b[2J" in succeeds(*args)
    fails("a\\x1b[2J", "run", model, tmp_path / "a\x1b[2J")


def test_run_takes_arrays_as_people_save_them(scorer, tmp_path, monkeypatch):
    model, x, ids, expected = scorer
    monkeypatch.chdir(tmp_path)
    np.save("x é.npy", np.asfortranarray(x.astype(">f8")))
    np.save("a=b.npy", ids.astype(">i4"))
    np.savez("in order.npz", x, ids.astype(np.uint8))
    np.savez_compressed("named.npz", ids=ids.astype(float), x=x)
    safetensors.numpy.save_file({"x": x, "ids": ids}, "both.safetensors")
    ways = (
        ["x é.npy", "a=b.npy"],
        ["ids=a=b.npy", "x é.npy"],
        ["in order.npz"],
        ["named.npz"],
        ["both.safetensors"],
    )
    readers = {
        "out é.npy": np.load,
        "out.npz": lambda name: np.load(name)["output"],
        "out.safetensors": lambda name: safetensors.numpy.load_file(name)["output"],
    }
    for inputs, (name, read) in zip(ways, [*readers.items()] * 2, strict=False):
        assert succeeds("run", model, *inputs, "-o", name) == "output: float32[3, 6]\n"
        np.testing.assert_allclose(read(name), expected, atol=1e-5)
        (tmp_path / name).unlink()
    assert "[[" in succeeds("run", model, "named.npz")


def test_run_names_nested_inputs_and_outputs_and_needs_no_torch(tmp_path):
    batch, _ = args = EveryPrimitive.arguments(3)
    np.savez(tmp_path / "in.npz", **{f"batch.{name}": x for name, x in batch.items()})
    given = "run", VERSION_1, tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    assert python_without(["torch"], "from pumice.cli import main; main()", *given).returncode == 0
    results = np.load(tmp_path / "out.npz")
    assert (list(results), results["more.2"]) == (["x", "more.0", "more.1", "more.2"], 4)
    np.testing.assert_allclose(results["x"], EveryPrimitive()(*args)["x"], atol=1e-4)
    fails("use .npz", *given[:-1], tmp_path / "out.npy")


def test_failures_are_one_line(scorer, tmp_path, monkeypatch):
    model, x, ids, _ = scorer
    monkeypatch.chdir(tmp_path)
    arrays = {"x": x, "ids": ids, "half": ids / 4 + 0.5, "far": ids + 5, "wide": x.T, "text": np.array(["a"])}
    for name, array in (arrays | {"huge": x.astype(float) * 1e300, "objects": np.array([{}])}).items():
        np.save(name, array)
    np.savez("other.npz", x=x, idz=ids)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-8])
    (tmp_path / "x.csv").write_text("1,2")
    for cause, *args in [
        ("ids is missing", "x.npy"),
        ("too many", "x.npy", "ids.npy", "x.npy"),
        ("no input idz; its inputs are x, ids", "other.npz"),
        ("given twice", "x=x.npy", "x=x.npy"),
        ("holds 2.5, which int64 cannot", "x.npy", "half.npy"),
        ("which float32 cannot", "huge.npy", "ids.npy"),
        ("expected float32", "text.npy", "ids.npy"),
        ("index out of range", "x.npy", "far.npy"),
        ("got float32[6, 3]", "wide.npy", "ids.npy"),
        ("Cannot read objects.npy", "objects.npy"),
        ("Cannot read cut.npy", "cut.npy"),
        ("no .npy, .npz or .safetensors", "x.csv"),
        ("gone.npy: No such file", "gone.npy"),
        ("must end in", "x.npy", "ids.npy", "-o", "out.txt"),
        ("gone/out.npy: No such file", "x.npy", "ids.npy", "-o", "gone/out.npy"),
        ("matches no Vulkan device", "--device", "nothing"),
    ]:
        fails(cause, "run", model, *args)
    archive = model.with_suffix(".pt2")
    torch.save({}, "weights.pt")
    fails("`pumice export` converts", "inspect", archive)
    fails("not a torch.export archive", "export", model, "-o", "out")
    fails("not a torch.export archive", "verify", "weights.pt")
    fails("the archive itself", "export", archive, "-o", archive)


def test_bench_and_profile(scorer, tmp_path):
    figures = succeeds("bench", scorer[0], "--seconds", 0, "--json")
    assert figures["calls"] == 5 and 0 < figures["least_ms"] <= figures["median_ms"] <= figures["most_ms"]
    assert "ms a call" in succeeds("bench", VERSION_1, "--seconds", 0)
    figures = succeeds("profile", scorer[0], "--json", "--trace", tmp_path / "trace.json")
    assert [(x["module"], x["flops"]) for x in figures["dispatches"] if x["flops"]] == [
        ("linear", 2 * 4 * 36)
    ]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "matmul" in succeeds("profile", scorer[0])


def test_inspect_needs_neither_torch_nor_vulkan(tmp_path):
    model = nn.ModuleDict({"<b>": nn.Linear(4, 4)})
    model.forward = lambda x: {"size": through_the_cpu(model["<b>"](x).relu()).exp()}
    pumice.export(model, (torch.ones(4, 4),), path := tmp_path / "m.pumice")
    given = "inspect", path, "--json", "--picture", tmp_path / "graph.html"
    facts = json.loads(
        python_without(["torch", "vulkan"], "from pumice.cli import main; main()", *given).stdout
    )
    assert (facts["inputs"], facts["outputs"]) == ({"x": "float32[4, 4]"}, {"size": "float32[4, 4]"})
    assert [part["on"] for part in facts["partitions"]] == ["GPU", "CPU", "GPU"]
    assert (facts["needs_torch"], facts["weight_bytes"], facts["activation_bytes"]) == (True, 80, 256)
    parser, kinds, texts = HTMLParser(), [], []
    parser.handle_startendtag = lambda tag, attributes: (
        tag == "rect" and kinds.append(dict(attributes)["class"])
    )
    parser.handle_data = texts.append
    parser.feed((tmp_path / "graph.html").read_text())
    assert kinds == ["input", "gpu", "cpu", "gpu", "output"]
    assert {"linear + relu", "in <b>", "CPU: aten.nextafter.default"} <= set(texts)
    assert "0 to 40; 5 in the example" in succeeds("inspect", VERSION_1)


def test_verify_fails_and_says_where(scorer, tmp_path):
    assert succeeds("verify", scorer[0].with_suffix(".pt2"), "--json")["matches"]

    class Rescorer(Scorer):  # a result keeps its type, so the overflow must come before it
        def forward(self, x, ids):
            return self.linear(super().forward(x, ids))

    model = Rescorer()
    model.linear.weight.data *= 1e4
    examples = torch.randn(4, 6) * 1e3, torch.arange(4)
    torch.export.save(torch.export.export(model, examples), tmp_path / "m.pt2")
    printed, complaint = command("verify", tmp_path / "m.pt2", "--precision", "fp16")
    assert "overflows float16" in printed and "self.linear(x + self.table(ids))" in printed
    assert complaint.endswith("aten.linear.default")
    printed = command("verify", tmp_path / "m.pt2", "--precision", "fp16", "--json")[0]
    assert json.loads(printed, parse_constant=pytest.fail)["overflow"]


@pytest.mark.slow
def test_an_archive_of_a_transformers_model_exports_in_a_new_process(tmp_path):
    config = hf.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    exported = torch.export.export(hf.BertModel(config).eval(), (torch.ones(1, 4, dtype=torch.int64),))
    torch.export.save(exported, tmp_path / "m.pt2")
    given = "export", tmp_path / "m.pt2", "--precision", "fp16"
    assert python_without(["vulkan"], "from pumice.cli import main; main()", *given).returncode == 0
    assert list(succeeds("inspect", tmp_path / "m.pumice", "--json")["outputs"])[1] == "pooler_output"


def test_the_cache_is_shown_and_cleared(scorer, tmp_path, monkeypatch):
    assert "is off" in succeeds("cache")
    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    pumice.load(scorer[0])
    (tmp_path / "kernels" / "mine.txt").write_text("kept")
    assert succeeds("cache", "--json")["kernels"]["entries"] > 0
    assert str(tmp_path) in succeeds("cache", "clear")
    assert [path.name for path in tmp_path.glob("*/*")] == ["mine.txt"]
