"""The commands in the README and the docs that need no GPU. `make test-commands` runs these."""

import doctest
import io
import json
import re
import runpy
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import uvicorn
import with_vulkan
from support import llama_cpp
from support.commands import succeeds
from support.gguf_files import llama
from support.language import save_chat_model, small
from support.pages import ROOT, blocks, commands

import pumice

pytestmark = pytest.mark.commands
GENERATE_OPCODES = ".venv/bin/python tools/generate_opcodes.py .cache/vulkan/include/spirv/unified1"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the commands name."""
    folder, model, x = tmp_path_factory.mktemp("docs"), torch.nn.Linear(8, 8), torch.randn(2, 8)
    torch.export.save(torch.export.export(model, (x,)), folder / "model.pt2")
    pumice.export(model, (x,), folder / "model.pumice")
    np.save(folder / "x.npy", x.numpy())
    (folder / "train.py").write_text("import torch; torch.ones(1).cuda()")
    save_chat_model(chatty := small("llama"), folder / "chat")
    (folder / "FOLDER").symlink_to("chat")
    llama().write(folder / "model.gguf")
    chatty.name_or_path = str(folder / "chat")
    pumice.CausalLM(chatty, 24).save(folder / "lm.pumice")
    return folder


@pytest.mark.parametrize("line", [line for line in commands() if line.startswith("pumice ")])
def test_pumice(line, files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setenv("PUMICE_CACHE", str(files / "cache") if "cache" in line else "off")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    if line.startswith("pumice serve"):  # it starts, on a free port, and then ends instead of serving
        monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        line += " --port 0 --max-sequences 1"
    if line.startswith("pumice exec"):  # which changes PyTorch for the rest of its process
        subprocess.run([sys.executable, "-m", *shlex.split(line)], check=True)
    else:
        succeeds(*shlex.split(line)[1:])


def test_installing(checkout, tmp_path):
    """Into a new environment, which borrows this one's PyTorch to save the download."""
    venv.create(home := tmp_path / "environment", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    checkout.run(f"{home}/bin/python -m " + 'pip install ".[torch]"')
    assert (packages / "pumice/py.typed").exists()
    assert pumice.devices()[0].driver in checkout.run(f"{home}/bin/pumice devices --json")


def test_the_demo_knows_a_cat(checkout):
    printed = checkout.run("make demo")
    assert re.search(r"%  .* cat\n", printed)
    assert float(re.search(r"Error +(\S+)", printed)[1]) < 1e-2


def test_conformance(checkout):
    printed = checkout.run("make conformance", "ARGS=add nextafter --samples 2 --dtypes float32 int64")
    for route in "compiled", '"vk"':
        assert (
            f"| {route} | float32 | 2 | 4 | 1 (50%) | 1 | 0 | 0 |\n| {route} | int64 | 1 | 2 | 1 (100%) |"
            in printed
        )
    assert (checkout.folder / "docs/operators.md").read_text() == (ROOT / "docs/operators.md").read_text()


def test_models(checkout):
    printed = checkout.run("make models", "ARGS=MiniLM")
    assert [
        printed.count(f"MiniLM-L6-v2 | {x} | matches |") for x in ("fp16", "`SentenceTransformer.encode`")
    ] == [1, 1]
    assert (checkout.folder / "docs/models.md").read_text() == (ROOT / "docs/models.md").read_text()


def test_everyday_code_in_small(checkout):
    printed = checkout.run(".venv/bin/python benchmarks/everyday.py", "embed", "--tiny", "--peer", "cpu")
    assert re.search(r"^\| embed( \| [\d.]+){5} \| \S+ \|$", printed, re.MULTILINE)


def test_the_path_without_matrices_in_small(checkout):
    printed = checkout.run(".venv/bin/python benchmarks/without_matrices.py", "--tiny", "--peer", "cpu")
    assert len(re.findall(r"^\| \S+ \| [\d.]+ ms.* MiB \|$", printed, re.MULTILINE)) == 3


def test_winograd_in_small(checkout):
    printed = checkout.run(".venv/bin/python benchmarks/winograd.py", "--tiny")
    direct, winograd = map(
        float, re.search(r"\| (\S+e-\d+) \| (\S+e-\d+) \|$", printed, re.MULTILINE).groups()
    )
    assert 2 * direct < winograd < 1e-3
    assert "give 0.0999756 and inf directly, and 0 and nan by Winograd" in printed


def test_serving_in_small(checkout):
    (checkout.folder / "FOLDER").symlink_to(llama_cpp.programs())
    printed = checkout.run(".venv/bin/python benchmarks/serving.py --llama-cpp FOLDER", "--tiny")
    assert len(re.findall(r"^\| [^|]+ \| [\d,]+( \| [\d.]+; [\d.]+){2} \|", printed, re.MULTILINE)) == 4


def test_single_operators_in_small(checkout):
    printed = checkout.run(".venv/bin/python benchmarks/operators.py", "cumsum", "--tiny", "--peer", "cpu")
    assert re.search(r"^\| cumsum \| 4( \| [\d.]+){4} \|$", printed, re.MULTILINE)


def test_a_short_soak(checkout):
    printed = checkout.run("make soak", "ARGS='resnet50-b1 float32' --calls 2")
    assert re.findall(r"^(.*): 2 calls are bit-identical.*device \+0 bytes", printed, re.MULTILINE) == [
        "resnet50-b1 float32"
    ]


def test_perplexities(checkout, files):
    """With a small model in place of the published ones, which are slow on a software driver."""
    (checkout.folder / "TEXT").write_text(" ".join(f"w{3 + at * at % 97}" for at in range(2048)))
    printed = checkout.run(".venv/bin/python tools/language_models.py TEXT", "--models", files / "chat")
    perplexities = dict(re.findall(r"^\| ([\w ]+) \|.*\| ([\d.]+)[^|]* \|$", printed, re.MULTILINE))
    assert "for 4 of 4 prompts" in printed and len(perplexities) == 6
    assert float(perplexities["float32"]) == pytest.approx(float(perplexities["Eager float32"]), abs=0.011)


def test_the_chart(checkout):
    times = {"pumice": 1, "compiled": 2, "eager": 8}
    rows = [{"workload": name, "precision": name[-4:]} | times for name in ("one-fp16", "two-fp32")]
    (checkout.folder / "figures.json").write_text(json.dumps(rows))
    checkout.run(".venv/bin/python benchmarks/chart.py figures.json docs/performance.svg")
    texts = {
        text.strip()
        for text in ElementTree.parse(checkout.folder / "docs/performance.svg").getroot().itertext()
    }
    assert {"one-fp16", "Pumice", "CUDA, compiled"} <= texts and "two-fp32" not in texts


def test_disassembling_a_kernel(checkout, monkeypatch):
    monkeypatch.chdir(checkout.folder)
    session = doctest.script_from_examples(blocks(ROOT / "CONTRIBUTING.md", "python")[0])
    exec(session, {})
    assert "OpEntryPoint GLCompute" in checkout.run("spirv-dis kernel.spv")


@pytest.fixture
def grammar(checkout):
    """A copy of the one that came with the tests' SPIR-V tools."""
    installed = Path(shutil.which("spirv-val")).parents[1] / "include/spirv/unified1"
    return shutil.copytree(installed, checkout.folder / GENERATE_OPCODES.split()[-1])


def numbers_in(project):
    names = runpy.run_path(project / "src/pumice/spirv/opcodes.py")
    return {
        (kind, name, x.value) for kind in names for name, x in getattr(names[kind], "__members__", {}).items()
    }


def test_the_opcodes_are_the_grammars(checkout, grammar):
    (checkout.folder / "src/pumice/spirv/opcodes.py").write_text("")
    checkout.run(GENERATE_OPCODES)
    assert ("Opcode", "FAdd", 129) in numbers_in(checkout.folder) == numbers_in(ROOT)


def test_a_grammar_that_is_too_old_changes_nothing(checkout, grammar):
    core = grammar / "spirv.core.grammar.json"
    core.write_text(core.read_text().replace("OpCooperativeMatrixLoadKHR", "OpOther"))
    with pytest.raises(AssertionError, match=r"lacks Opcode\.CooperativeMatrixLoadKHR"):
        checkout.run(GENERATE_OPCODES)
    assert numbers_in(checkout.folder) == numbers_in(ROOT)


def test_running_under_another_driver():
    line = ".venv/bin/python tools/with_vulkan.py --testing COMMAND".replace(
        ".venv/bin/python", sys.executable
    )
    line = line.replace("COMMAND", f"--driver swiftshader {sys.executable} -m pumice devices --json")
    assert "SwiftShader" in subprocess.check_output(shlex.split(line), cwd=ROOT, text=True)


def test_ci_runs_the_checks_themselves():
    """They cannot run inside a test, as they run the tests."""
    script = re.findall(
        r"^(?:beside (?:nice -n 19 )?)?(make .*)$", (ROOT / ".ci/run").read_text(), re.MULTILINE
    )
    checks = "make lint", "make test", "make test-drivers", "make test-commands", "make test-lowest"
    assert {*checks, "make test-slow", "make test-vendors", "make test-windows", "make fuzz"} <= set(script)


@pytest.mark.parametrize(
    ("line", "chosen"),
    [
        (
            'make test-vendors ARGS="-rP --show-capture=stdout"',
            "test_vendors.py::test_every_kernel_builds_and_the_heavy_ones_do_not_spill",
        ),
        ("make test-benchmarks", "test_benchmarks.py::test_whole_models"),
        (
            ".venv/bin/python -m pytest -n 8 --ignore tests/vendors --ignore tests/windows",
            "test_gemm.py::test_every_config",
        ),
    ],
)
def test_what_runs_tests_finds_them(line, chosen, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only --quiet")
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    monkeypatch.delenv("ARGS", raising=False)
    assert chosen in subprocess.check_output(shlex.split(line), cwd=ROOT, text=True)


def test_homebrew_is_asked_for_what_the_set_up_installs():
    """There is no macOS to run it on."""
    verb, driver, _ = with_vulkan.SYSTEM_PACKAGES["brew"]
    assert f"brew {verb} {driver}" == "brew install molten-vk vulkan-loader"


@pytest.mark.parametrize("line", [x for x in commands() if re.match(r"\.venv/bin/python \S+\.py .*--", x)])
def test_a_script_has_the_flags_that_the_docs_give_it(line):
    usage = subprocess.check_output([sys.executable, line.split()[1], "--help"], cwd=ROOT, text=True)
    assert set(re.findall(r"--[\w-]+", line)) <= set(re.findall(r"--[\w-]+", usage))
