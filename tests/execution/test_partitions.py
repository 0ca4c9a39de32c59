import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, check, kernels, through_the_cpu
from torch import nn

import pumice
from pumice.runtime import compute_graph, transfer

pytestmark = pytest.mark.filterwarnings("ignore:Pumice runs these operators")


@torch.library.custom_op("pumice_tests::rolled", mutates_args=())
def rolled(x: torch.Tensor, by: int) -> torch.Tensor:
    return torch.from_numpy(np.roll(x.numpy(), by))


rolled.register_fake(lambda x, by: torch.empty_like(x))


def spectral(x):
    spectrum = torch.linalg.eigvals(x.relu())
    return torch.nextafter(x * 2, x) + spectrum.abs().sum()


def test_one_warning_names_each_operator_its_reason_and_the_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = check(spectral, torch.randn(4, 4), fallback=True)
    (warning,) = [x for x in caught if "on the CPU:" in str(x.message)]
    message = str(warning.message)
    assert "aten.nextafter.default: it has no translation" in message
    assert "aten.linalg_eig.default: it has no translation" in message
    assert f"{__file__}:{spectral.__code__.co_firstlineno + 1}: spectrum = torch.linalg.eigvals" in message
    assert warning.filename.endswith("oracle.py")
    assert all(name in message for name in program.report.cpu_ops)
    assert program.report.partitions == 3
    with pytest.raises(pumice.UnsupportedError) as error:
        pumice.compile(spectral, (torch.randn(4, 4),), fallback=False)
    assert str(error.value).splitlines()[1:] == message.splitlines()[1:]


@pytest.mark.parametrize(
    ("model", "partitions"),
    [
        (lambda x: rolled(x.T[1:], 1).T, 1),
        (lambda x: rolled(rolled(x, 1).view(-1), 2) + 1, 2),
        (lambda x: rolled(x, 1) + rolled(x.sin(), 2) + rolled(x.cos(), 3), 3),
        (lambda x: rolled(rolled(x, 1).sin(), 2) + x.cos(), 4),
    ],
)
def test_as_few_partitions_as_possible(model, partitions):
    assert check(model, torch.randn(3, 4), fallback=True).report.partitions == partitions


def branch(x):
    return torch.cond(x.sum() > 0, through_the_cpu, lambda x: x.cos() * 2, (x + 1,)) * 3


def loop(x):
    return (
        torch.while_loop(lambda x: x.abs().sum() < 500, lambda x: (through_the_cpu(x * 2),), (x + 1,))[0] - 1
    )


FALLING_BACK = {
    "data-dependent shape": lambda x: (
        through_the_cpu(x[x > 0]) * 2,
        x.nonzero().shape[0],
        x[x > 0].sum() + x,
    ),
    "item": lambda x: (x * (x > 0).sum().item(), x.max().item()),
    "cond": branch,
    "while": loop,
    "solve": lambda x: torch.linalg.solve(x + 9j * torch.eye(3), x + 0j).tanh(),
    "complex result": lambda x: torch.fft.fft(x.exp()).tanh(),
    "transposed before the CPU": lambda x: torch.view_as_complex((x.T + 1)[:, :2].contiguous()).tanh(),
}


@pytest.mark.parametrize("name", FALLING_BACK)
def test_what_falls_back_follows_each_calls_data(name):
    model = FALLING_BACK[name]
    program = check(model, torch.rand(3, 3), fallback=True)
    assert program.report.cpu_ops
    for x in -torch.rand(3, 3), torch.randn(3, 3):
        assert_same(program(x), model(x))


def test_an_error_on_the_cpu_is_pytorchs():
    program = check(lambda x: torch.linalg.inv(x * 2j), torch.eye(2), fallback=True)
    with pytest.raises(torch.linalg.LinAlgError):
        program(torch.zeros(2, 2))


def test_random_operators_stay_random_and_follow_the_seed():
    def model(x):
        return F.dropout(x + torch.randn(50), 0.5), torch.rand(3), torch.randint_like(x, 9)

    program = pumice.compile(model, (x := torch.ones(50),))
    assert not any(torch.equal(a, b) for a, b in zip(program(x), program(x), strict=True))
    torch.manual_seed(5)
    got = program(x)
    torch.manual_seed(5)
    assert_same(got, model(x))


def test_what_depends_on_constants_alone_needs_no_fallback():
    weight = torch.randn(4, 4) + 4 * torch.eye(4)
    program = check(
        lambda x: x @ torch.linalg.inv(weight) * torch.fft.fft(weight).tanh().abs(), torch.randn(4, 4)
    )
    assert kernels(program) == ["matmul"]


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_partitions_share_a_weight_and_no_call_uploads_it(monkeypatch, precision):
    inner = nn.Linear(32, 32, bias=False)
    model = nn.Sequential(nn.Sequential(inner), nn.Tanh())

    def twice(x):
        return model(rolled(model(x), 1))

    x = torch.randn(2, 32)
    program = check(twice, x, fallback=True, precision=precision, atol=2e-3)
    assert (program.report.partitions, program.report.weight_bytes) == (3, 32 * 32 * (2 if precision else 4))
    for module, name in (transfer, "upload"), (compute_graph, "upload_pieces"):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("uploaded"))
    assert all(value.type.shape == (2, 32) for part in program._main.computes for value in part.inputs)
    assert_same(program(x), twice(x), atol=2e-3)


def test_device_tensors_pass_through_cpu_parts():
    def model(x):
        return rolled(x, 1), rolled(x + 1, 2) * x

    program = check(model, x := torch.randn(5), fallback=True)
    assert_same([torch.from_numpy(y.numpy()) for y in program(pumice.tensor(x))], model(x))


def test_types_that_the_device_lacks_run_on_the_cpu(restrict):
    restrict(float64=False)
    program = check(lambda x: (x.double() * 1e-3).cumsum(0).float().relu(), torch.randn(9), fallback=True)
    assert "aten.cumsum.default" in program.report.cpu_ops


def test_an_assertion_in_the_model_stays_on_the_gpu():
    def model(x):
        torch._assert_async((x > 0).all(), "positive")
        return x.log()

    with pytest.raises(RuntimeError, match="assertion"):
        check(model, torch.ones(3))(-torch.ones(3))


def test_an_exported_program_with_effect_tokens():
    module = type("Solve", (nn.Module,), {"forward": lambda self, a, b: torch.linalg.solve(a, b) + 1})()
    args = torch.eye(3) * 2, torch.ones(3)
    assert_same(pumice.compile(torch.export.export(module, args).run_decompositions())(*args), module(*args))


def test_empty_results_keep_the_types_that_pytorch_gives_them():
    check(lambda x: x.unique_consecutive(True, True, dim=1), torch.ones(5, 0, 5), fallback=True)


def test_a_result_goes_to_the_device_that_the_model_names():
    assert pumice.compile(lambda x: x.new_zeros(2, device="meta"), (x := torch.ones(2),))(x).is_meta
