"""The first use of a device. The software driver stands in for a GPU, with work to suit it."""

import importlib
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from weakref import WeakKeyDictionary

import pytest
import torch
from support.commands import succeeds
from support.determinism import deterministic
from support.oracle import check, compute_of, whole_numbers

from pumice import cache
from pumice.errors import DeviceError, OutOfMemoryError
from pumice.lowering import calibration, measuring
from pumice.lowering.bench import least_seconds
from pumice.lowering.calibration import fitted, measurements_of
from pumice.lowering.measuring import Measurements
from pumice.spirv import Capabilities, Matrices, MatrixShape, Slowness

H100 = Measurements(60e12, 470e9, 2e-6, 2.8e12, "faster")
WITH_MATRICES = Capabilities(32, (MatrixShape(16, 16, 16),), cores=132)


@pytest.fixture
def first_use(device, monkeypatch):
    """Calling it makes the device as new as it is to another process."""
    offered = device.capabilities
    assert offered.matrix_shapes, "the tests need lavapipe 26, or tensor cores"
    monkeypatch.setattr(device, "info", replace(device.info, kind="integrated"))
    for name, size in {"_SIDE": 64, "_STREAMED_BYTES": 1 << 20, "_GROUPS": 4, "SECONDS": 600}.items():
        monkeypatch.setattr(measuring, name, size)

    def forget():
        monkeypatch.setattr(device, "capabilities", offered)
        monkeypatch.setattr(device, "untimed", None)
        monkeypatch.setattr(calibration, "_measured", WeakKeyDictionary())

    forget()
    return forget


def matmul_uses_matrices():
    program = check(torch.matmul, *(whole_numbers(40, 40, dtype=torch.float16) for _ in "ab"), rtol=0, atol=0)
    return any(b"cooperative_matrix" in node.kernel.code for node in compute_of(program).execute_nodes)


def test_everything_is_measured(device, first_use):
    found = measurements_of(device)
    assert min(found.flops, found.core_flops, found.dispatch_seconds, found.bandwidth) > 0
    assert found.matrices in ("faster", "slower") and device.capabilities.slowness.is_measured
    assert matmul_uses_matrices() == (found.matrices == "faster")


def test_the_devices_clock_counts_and_not_the_wait_behind_other_processes(device, first_use, monkeypatch):
    monkeypatch.setattr(device.clock, "seconds", lambda *_: 0.25)
    found = measurements_of(device)
    assert (found.dispatch_seconds, found.bandwidth) == (0.25, 2 * measuring._STREAMED_BYTES / 0.25)


@pytest.mark.parametrize("undisturbed", [3, 7])
def test_interrupted_runs_do_not_count(undisturbed):
    """Only one in so many runs escapes another process's time slice."""
    turns = itertools.count(1)

    def prepare(count):
        return lambda: 8e-6 + count * 2e-6 + (0.002 if next(turns) % undisturbed else 0)

    assert least_seconds(prepare, 0.0004) == pytest.approx(2e-6, rel=0.03)


def test_no_timing_chooses_a_deterministic_kernel(first_use, monkeypatch):
    def kernels(found, **options):
        first_use()
        monkeypatch.setattr(calibration, "measure", lambda _: found)
        a, b = (whole_numbers(*shape, dtype=torch.float16) for shape in ((16, 1024), (1024, 16)))
        return [x.kernel.code for x in compute_of(check(torch.matmul, a, b, **options)).execute_nodes]

    slow = Measurements(1.2e12, 0.21e12, 14e-6, 40e9, "slower")
    monkeypatch.setattr(importlib.import_module("pumice.lowering.lower"), "fastest", lambda *_: 1)
    assert kernels(H100) != kernels(slow)
    with deterministic():
        assert kernels(H100) == kernels(slow) == kernels(Measurements()) == kernels(H100, tune=True)
        assert not any(b"cooperative_matrix" in code for code in kernels(replace(H100, matrices="wrong")))


def test_the_doctor_reports_it(first_use, monkeypatch):
    monkeypatch.setattr(calibration, "measure", lambda _: replace(H100, matrices="wrong"))
    monkeypatch.setattr(importlib.import_module("pumice.cli.doctor"), "CHECKS", {})
    assert succeeds("doctor", "--json")["measured"]["bandwidth"] == H100.bandwidth
    assert re.search(r"^Measured\n(  .*\n)*  matrices +wrong$", succeeds("doctor"), re.MULTILINE)


def test_matrices_that_multiply_wrongly_are_not_used(first_use, monkeypatch, device):
    multiply_add = Matrices.multiply_add
    monkeypatch.setattr(
        Matrices, "multiply_add", lambda self, a, b, _: multiply_add(self, a, b, self.zeros())
    )
    assert not matmul_uses_matrices()
    assert measurements_of(device).matrices == "wrong"


def test_matrices_that_do_not_build_are_not_used(first_use, monkeypatch, device):
    def get(kernel, build=device.pipelines.get):
        if b"cooperative_matrix" in kernel.code:
            raise DeviceError("Vulkan could not build the kernel matmul")
        return build(kernel)

    monkeypatch.setattr(device.pipelines, "get", get)
    assert not matmul_uses_matrices()


@pytest.mark.parametrize(("with_them", "verdict"), [(1.0, "faster"), (3.0, "slower")])
def test_matrices_must_beat_registers(first_use, monkeypatch, device, with_them, verdict):
    def seconds(_trial, node):
        return with_them if b"cooperative_matrix" in node.kernel.code else 2.0

    monkeypatch.setattr(measuring._Trial, "_seconds", seconds)
    assert measurements_of(device).matrices == verdict
    assert bool(device.capabilities.matrix_shapes) == (verdict == "faster")


def test_a_compiler_that_takes_too_long_is_not_waited_for(first_use, monkeypatch, device):
    offered, released = device.capabilities, threading.Event()
    monkeypatch.setattr(measuring, "SECONDS", 0.05)
    monkeypatch.setattr(device.pipelines, "get", lambda _: released.wait(60))
    try:
        assert measurements_of(device) == Measurements() and device.capabilities == offered
    finally:
        released.set()


def test_it_is_measured_once_and_a_bad_cache_costs_only_time(first_use, monkeypatch, device, tmp_path):
    calls = []
    monkeypatch.setattr(
        calibration, "measure", lambda _: calls.append(None) or replace(H100, matrices="wrong")
    )

    def count_after_a_first_use():
        first_use()
        assert measurements_of(device) == measurements_of(device) == replace(H100, matrices="wrong")
        assert not device.capabilities.matrix_shapes
        return len(calls)

    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    assert [count_after_a_first_use(), count_after_a_first_use()] == [1, 1]
    (entry,) = (tmp_path / "tuning").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"wrong", b"right"))
    assert [count_after_a_first_use(), count_after_a_first_use()] == [2, 2]
    monkeypatch.setenv("PUMICE_CACHE", str(entry))  # a file, so that nothing can be written under it
    assert [count_after_a_first_use(), count_after_a_first_use()] == [3, 4]


def test_a_full_device_is_measured_by_a_later_process(first_use, monkeypatch, device, tmp_path):
    def full(*_, **__):
        raise OutOfMemoryError("full")

    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    monkeypatch.setattr(measuring, "Lowering", full)
    assert measurements_of(device) == Measurements() and cache.sizes("tuning") == []


@pytest.mark.parametrize("noise", [0.8, 1, 1.25])
def test_a_device_like_the_one_that_the_model_was_fitted_on_keeps_it(noise):
    found = replace(H100, **{name: x * noise for name, x in asdict(H100).items() if isinstance(x, float)})
    assert fitted(WITH_MATRICES, found, reports_cores=True) == replace(
        WITH_MATRICES, slowness=Slowness(is_measured=True)
    )


def test_an_integrated_gpu_gets_its_cores_counted_and_its_costs_scaled():
    offers = fitted(Capabilities(), Measurements(1.2e12, 0.21e12, 14e-6, 40e9), reports_cores=False)
    assert (offers.cores, offers.slowness) == (6, Slowness(2, 4, 4, is_measured=True))


@pytest.mark.parametrize("verdict", [None, "wrong", "slower", "faster"])
def test_dot_products_of_halves_are_used_only_once_they_are_proved(verdict):
    offers = fitted(Capabilities(half_dot_product=True), Measurements(half_dot_product=verdict), True)
    assert offers.half_dot_product == (verdict == "faster")


def test_a_trial_is_one_kernel_on_a_gpu_that_would_split_it(device, restrict, monkeypatch):
    restrict(software=False, cores=132, matrix_shapes=(), shared_bytes=48 << 10)
    monkeypatch.setattr(device.pipelines, "get", lambda kernel: None)  # this driver has less shared memory
    with ThreadPoolExecutor(1) as pool:
        node = measuring._Meter(device, pool).matmul(1, device.capabilities)()
    assert node.flops == 2 * 1024**3 and node.writes[0].type.shape == (1024, 1024)
