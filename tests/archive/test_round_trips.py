import collections
import copy
import dataclasses
import errno
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import VERSION_1, EveryPrimitive, graph_of, python_without
from support.oracle import assert_same, through_the_cpu
from support.saved_cases import Decisions
from torch import nn

import pumice
from pumice import archive
from pumice.archive import primitives
from pumice.archive.sizes import SizeReader, SizeWriter
from pumice.ir import DType, Graph, Value, ops, symbolic
from pumice.ir.constraints import constraint, stays_inside
from pumice.ir.indexing import axes
from pumice.ir.weight_formats import FORMATS
from pumice.program import files

pytestmark = pytest.mark.filterwarnings("ignore:Pumice runs these operators")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a modèl.pumice"


def reloaded(path, model, args, kwargs=None, **options):
    pumice.export(model, args, path, kwargs, **options)
    return pumice.load(path)


def test_a_version_1_file_still_loads():
    model, program = EveryPrimitive(), pumice.load(VERSION_1)
    for length in 5, 1, 40:
        assert_same(program(*model.arguments(length)), model(*model.arguments(length)))
    with pytest.raises(pumice.InputError, match="from 0 to 40"):
        program(*model.arguments(41))


def test_version_2_weight_formats_still_load():
    """The file holds two rows of each format, and their values by the gguf package or the docs' rule."""
    decoded, expected = pumice.load(VERSION_1.with_name("version_2_formats.pumice"))()
    assert torch.equal(decoded, expected) and expected.count_nonzero(1).min() > 128


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "first", "eagers"),
    [("hybrid", 5, [67, 24, 4, 67, 86, 21, 71, 5]), ("sinks", 81, [0, 6, 83, 62, 49])],
)
def test_version_2_language_models_still_load(name, first, eagers):
    """A Qwen3.5 with experts, and a gpt-oss with a ring and an 8-bit cache."""
    lm = pumice.load(VERSION_1.with_name(f"version_2_{name}.pumice"))
    text = lm.generate([list(range(first, first + 12))], max_new_tokens=len(eagers), eos_token_id=None)
    assert text[0, 12:].tolist() == eagers


@pytest.mark.slow
def test_version_2_decisions_and_factorizations_still_load():
    program = pumice.load(VERSION_1.with_name("version_2_decisions.pumice"))
    for sign in 1, -1:
        assert_same(program(*(given := Decisions.arguments(sign))), Decisions()(*given))


def test_the_kept_files_have_every_primitive_and_weight_format():
    kept = [graph_of(path)["programs"]["main"] for path in VERSION_1.parent.glob("*.pumice")]
    values = [value for graph in kept for value in graph["values"]]
    assert primitives._PRIMITIVES.keys() - {value["op"] for value in values} == {"host_call"}
    formats = {x.get("format") or f"int{x['bits']}" for x in values if x["op"] == "dequantize"}
    assert formats == FORMATS.keys()


def test_state_is_saved_as_it_is_and_as_it_began(path):
    model, args = EveryPrimitive(), EveryPrimitive.arguments(4)
    program = pumice.compile(model, args, dynamic_shapes=model.dynamic_shapes())
    first = program(*args)
    program.save(path)
    copies = [pumice.load(path), pickle.loads(pickle.dumps(program)), copy.deepcopy(program)]
    second = program(*args)
    for other in copies:
        assert_same(other(*args), second, rtol=0, atol=0)
        other.reset()
        assert_same(other(*args), first, rtol=0, atol=0)
        assert other.report == program.report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_reads_packed_weights_back_and_matches_exporting(path, dtype):
    model, x = nn.Conv2d(8, 5, 3).to(dtype), torch.randn(1, 8, 6, 6, dtype=dtype)
    pumice.export(model, (x,), path)
    exported = path.read_bytes()
    pumice.load(path).save(path)
    assert path.read_bytes() == exported
    pumice.compile(model, (x,)).save(path)
    assert path.read_bytes() == exported
    assert torch.equal(safetensors.torch.load_file(path)["weight"], model.weight)


def test_a_weight_is_stored_once_and_an_empty_state_not_at_all(path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(64, 64), nn.Linear(64, 64, bias=False)
            self.head.weight = self.table.weight
            self.register_buffer("cache", torch.zeros(64, 64))

        def forward(self, ids):
            self.cache += doubled(self.head(self.table(ids))) + torch.nextafter(self.table.weight, ids * 0.0)
            return self.cache * 2

    model, ids = Tied(), torch.arange(64)
    assert_same(reloaded(path, model, (ids,))(ids), model(ids))
    assert len(safetensors.torch.load_file(path)) == 1


def test_infinities_and_nan_survive(path):
    def model(x, limit):
        return x.clamp(max=limit).masked_fill(x > 1, torch.nan), x.where(x > 0, -torch.inf), x * -0.0, -limit

    x = torch.tensor([-1.0, 0.5, 2.0])
    assert str(reloaded(path, model, (x, torch.inf))(x, torch.inf)) == str(model(x, torch.inf))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Sample:
    data: torch.Tensor
    extra: list


torch.export.register_dataclass(Sample)


def test_containers_come_back_as_their_own_classes_or_as_stand_ins(path):
    def model(sample, pair, *, table):
        total = sample.data + sample.extra[0] * pair.right - table[3]
        return Sample(total, [pair.left + 1]), Pair(total.max(0), collections.OrderedDict(b=-total, a=None))

    x = torch.randn(3)
    args, kwargs = (Sample(x, [x + 1]), Pair(x + 2, x + 3)), {"table": {3: x + 4}}
    got, want = reloaded(path, model, args, kwargs)(*args, **kwargs), model(*args, **kwargs)
    assert_same(got, want)
    assert torch.utils._pytree.tree_structure(got) == torch.utils._pytree.tree_structure(want)
    code = (
        "import pumice, numpy as np, types; x = np.ones(3, 'f')\n"
        "sample = types.SimpleNamespace(data=x, extra=[x])\n"
        "sample, pair = pumice.load(sys.argv[1])(sample, (x, x), table={3: x})\n"
        "print(sample.extra[0], pair.left.values, pair.right['a'])"
    )
    assert python_without(["torch"], code, path).stdout == "[2. 2. 2.] 1.0 None\n"


def test_transformers_outputs_and_caches_with_and_without_torch(path):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)).eval()
    ids = torch.tensor([[3, 1, 4]])
    inputs = {"input_ids": ids, "past_key_values": model(ids).past_key_values}
    got = reloaded(path, model, (), inputs)(**inputs)
    want = model(**inputs)
    assert (type(got), type(got.past_key_values)) == (type(want), hf.DynamicCache)
    assert_same(got, want)
    pumice.export(model, (ids,), path)
    code = (
        "import pumice, numpy as np; out = pumice.load(sys.argv[1])(np.array([[3, 1, 4]]))\n"
        "assert out[0] is out.logits is out['logits']\n"
        "print(out.logits.argmax(-1).tolist(), out[1].layers[0].keys.shape)"
    )
    expected = f"{model(ids).logits.argmax(-1).tolist()} (1, 2, 3, 4)\n"
    assert python_without(["torch"], code, path).stdout == expected


def test_importing_brings_in_nothing_heavy():
    code = "import pumice; print({'torch', 'numpy', 'vulkan'} & set(sys.modules), 'load' in dir(pumice))"
    assert python_without([], code).stdout == "set() True\n"


def test_loading_imports_no_torch_and_nothing_slow():
    code = "import pumice; pumice.load(sys.argv[1]); print({'torch', 'ml_dtypes', 'rich'} & set(sys.modules))"
    assert python_without([], code, VERSION_1).stdout == "set()\n"


def test_exporting_needs_no_vulkan_and_the_file_runs_on_a_lesser_device(path, restrict):
    code = (
        "import torch, pumice; torch.manual_seed(0)\n"
        "pumice.export(torch.nn.Linear(32, 32), (torch.ones(32, 32),), sys.argv[1], precision='fp16')"
    )
    assert python_without(["vulkan"], code, path).returncode == 0
    restrict(matrix_shapes=(), subgroup_size=None, float16=False, storage16=False, int64=False)
    model, x = nn.Linear(32, 32), torch.randn(32, 32)
    assert_same(pumice.load(path)(x), model(x), atol=3e-3)


@torch.library.custom_op("pumice_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


doubled.register_fake(torch.empty_like)


def test_cpu_parts_are_saved_and_say_what_they_need(path):
    phase = torch.randn(3, dtype=torch.complex64)

    def model(x):
        y = torch.cond(x.sum() > 0, through_the_cpu, lambda x: x.cos(), (x + 1,))
        return (
            torch.linalg.solve(y + 9 * torch.eye(3) * phase, phase).abs(),
            doubled(x[x > 0]),
            x.max().item(),
            torch.linalg.inv(y),
        )

    program = reloaded(path, model, (torch.rand(3, 3),))
    assert_same(program(x := torch.randn(3, 3)), model(x))
    code = "import pumice; pumice.load(sys.argv[1])"
    assert (
        "UnsupportedError: This program needs PyTorch, to run" in python_without(["torch"], code, path).stderr
    )
    assert "pumice_tests.doubled.default; import the module" in python_without([], code, path).stderr
    with pytest.raises(pumice.UnsupportedError, match="fallback=False"):
        pumice.export(model, (x,), path, fallback=False)


def test_an_operator_that_may_have_side_effects_is_not_saved(path):
    torch.library.define("pumice_tests::unknown", "(Tensor x) -> Tensor")
    torch.library.register_fake("pumice_tests::unknown", torch.empty_like)
    with pytest.raises(pumice.UnsupportedError, match=r"pumice_tests\.unknown.*without side effects"):
        pumice.export(torch.ops.pumice_tests.unknown, (torch.ones(2),), path)
    assert not list(path.parent.iterdir())


def test_a_view_that_a_reader_could_not_prove_is_saved_as_a_lookup(path):
    program = pumice.compile(lambda x: x + 0, (x := torch.arange(4.0),))
    given_value = Value(ops.Input("x"), [], DType.FLOAT32, [4])
    (i,) = axes((4,))
    view = Value(ops.View((i - 2 * (i // 2),)), [given_value], DType.FLOAT32, [4])
    files.save(
        path, archive.Contents({"main": archive.Entry(Graph((given_value,), (view,)), program._signature)})
    )
    assert pumice.load(path)(x).tolist() == [0, 1, 0, 1]


def test_a_full_disk_or_a_crash_leaves_the_old_file_whole(path, monkeypatch):
    program = reloaded(path, nn.Linear(64, 64), (torch.ones(64),))
    path.chmod(0o640)
    before = path.read_bytes()
    code = "import os, pumice; os.fsync = lambda _: os._exit(9); pumice.load(sys.argv[2]).save(sys.argv[1])"
    assert python_without([], code, path, VERSION_1).returncode == 9
    assert path.read_bytes() == before
    present = set(path.parent.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left")))
        with pytest.raises(OSError, match=f"No space left.*{path.name}"):
            program.save(path)
    assert (path.read_bytes(), set(path.parent.iterdir())) == (before, present)
    (link := path.with_name("link")).symlink_to(path)
    program.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_loading_holds_little_of_the_file_at_a_time(path):
    pumice.export(nn.Embedding(10_000, 1024), (ids := torch.arange(2),), path)
    pumice.load(path)
    tracemalloc.start()
    program = pumice.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    expected = program(ids)
    path.unlink()
    assert torch.equal(copy.deepcopy(program)(ids), expected)


LEAVES = st.sampled_from([symbolic.symbol("s0", 1, 50, 7), symbolic.symbol("s1", hint=3), *axes((5, 9))])


def combined(parts):
    numbers = st.integers(1, 9)
    return st.one_of(
        st.builds(lambda a, b, n: a * n - b, parts, parts, numbers),
        st.builds(lambda a, b: a * b, parts, parts),
        st.builds(lambda a, n: a // n + a % n, parts, numbers),
        st.builds(symbolic.minimum, parts, parts),
    )


@settings(max_examples=200)
@given(st.recursive(LEAVES, combined, max_leaves=6))
def test_any_index_survives_and_is_only_proved_where_it_stays_inside(index):
    writer = SizeWriter()
    written = writer.size(index)
    assert SizeReader(writer.symbols).size(written, (5, 9)) == index
    rows, columns = np.indices((5, 9))
    positions = np.asarray(symbolic.substitute(index, {"s0": 7, "s1": 3, "i0": rows, "i1": columns}))
    too_short = int(positions.max()) if positions.min() >= 0 else 2**30
    assert not constraint(stays_inside, (index,), (5, 9), (too_short,)).holds({"s0": 7, "s1": 3})
