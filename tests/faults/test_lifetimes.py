"""Threads, forks, closing, exiting, and memory over long runs."""

import copy
import gc
import itertools
import pickle
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.language import small
from torch import nn

import pumice
from pumice.execution.freeing import release_memory
from pumice.vulkan import open_device


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file that gives `table[ids] * 2` for any number of ids, and the table."""
    table, path = torch.randn(50, 4), tmp_path_factory.mktemp("lifetimes") / "model.pumice"
    shapes = ({0: torch.export.Dim("n", max=5000)},)
    pumice.export(lambda ids: table[ids] * 2, (torch.arange(8),), path, dynamic_shapes=shapes)
    return path, table.numpy()


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("count", [1, 3])
def test_eight_threads_get_their_own_results_and_errors(saved, eager_switching, count):
    programs, table = [pumice.load(saved[0]) for _ in range(count)], saved[1]

    def work(thread):
        random, program = np.random.default_rng(thread), programs[thread % count]
        for turn in range(40):
            ids = random.integers(0, 50, random.integers(2, 300))
            if turn % 5 == 0 and thread < 4:
                with pytest.raises(IndexError):
                    program(ids + 50)
            result = program(pumice.tensor(ids)).numpy() if thread >= 4 else program(ids)
            np.testing.assert_array_equal(result, table[ids] * 2)
        np.testing.assert_array_equal(pumice.load(saved[0])(ids), table[ids] * 2)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_closing_while_other_threads_call(saved, eager_switching):
    program, ids, started = pumice.load(saved[0]), np.arange(8), threading.Barrier(5)

    def work():
        started.wait()
        with pytest.raises(pumice.PumiceError, match="has been closed"):
            while True:
                np.testing.assert_array_equal(program(ids), saved[1][:8] * 2)

    with ThreadPoolExecutor(4) as pool:
        running = [pool.submit(work) for _ in range(4)]
        started.wait()
        program(ids)
        program.close()
        for future in running:
            future.result()


def test_every_order_of_ending_frees_everything(driver, saved):
    ids = np.arange(8)
    for order in itertools.permutations(["close", "program", "twin", "result"]):
        held = {"program": pumice.load(saved[0])}
        held |= {"twin": copy.copy(held["program"]), "result": held["program"](pumice.tensor(ids))}
        for step in order:
            if "result" in held:
                np.testing.assert_array_equal(held["result"].numpy(), saved[1][:8] * 2)
            if step != "close":
                del held[step]
            elif "program" in held:
                held["program"].close()
        release_memory([open_device()])
        assert not driver.live["Memory"] and not driver.live["Buffer"]


@pytest.mark.parametrize("how", ["with", "drop", "cycle"])
def test_the_driver_has_the_memory_back_at_once(driver, how):
    program = pumice.compile(nn.Linear(64, 64), (torch.ones(2, 64),))
    program(torch.ones(2, 64))
    assert driver.live["Memory"]
    if how == "with":
        with program as same:
            assert same is program
    elif how == "cycle":
        cycle = [program]
        cycle.append(cycle)
        del program, cycle
        gc.collect()
    else:
        del program
    assert not driver.live["Memory"]


def test_a_closed_program_says_so(saved, tmp_path):
    with pumice.load(saved[0]) as program:
        ids = np.arange(8)
    program.close()
    uses = [lambda: program(ids), lambda: program.profile(ids), program.reset, lambda: pickle.dumps(program)]
    for use in *uses, lambda: program.save(tmp_path / "x"), lambda: copy.deepcopy(program):
        with pytest.raises(pumice.PumiceError, match="has been closed"):
            use()
    assert program.report.weight_bytes == 800 and "Program" in repr(program)


@pytest.mark.slow
def test_closing_a_language_model(driver):
    with pumice.CausalLM(small("gpt2"), 16) as model:
        model.generate([[1, 2]], max_new_tokens=2)
    assert not driver.live["Memory"]
    with pytest.raises(pumice.PumiceError, match="has been closed"):
        model.generate([[1, 2]], max_new_tokens=2)


@pytest.mark.slow
def test_dropping_a_language_model(driver):
    pumice.CausalLM(small("gpt2"), 16).generate([[1, 2]], max_new_tokens=2)
    gc.collect()
    assert not driver.live["Memory"]


def script(saved, code):
    start = "import atexit, os, signal, sys, threading, time, numpy as np, pumice\n"
    start += "signal.alarm(100); path, ids = sys.argv[1], np.arange(8)\n"
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", start + code, saved[0]],
        timeout=120,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_use_after_a_fork_raises_and_the_parent_goes_on(saved):
    code = """
program, tensor = pumice.load(path), pumice.tensor(ids)
want, holding = program(ids), threading.Event()
def hold():
    with program._executable.lifetime.lock, program._main.device.stream.lock:
        holding.set(); time.sleep(1)
threading.Thread(target=hold).start(); holding.wait()
if (child := os.fork()) == 0:
    signal.alarm(60)
    for use in lambda: program(ids), tensor.numpy, tensor.clone, program.reset, lambda: pumice.load(path):
        try: use()
        except pumice.DeviceError as error: print("spawn" in str(error))
    program.close()
    del program, tensor
    sys.stdout.flush(); os._exit(0)
print(os.waitpid(child, 0)[1], np.array_equal(program(ids), want))
"""
    assert script(saved, code) == [*["True"] * 5, "0 True"]


@pytest.mark.slow
def test_vk_tensors_after_a_fork_and_a_data_loaders_workers(saved):
    code = """
import torch, pumice.eager
x = torch.ones(3).to("vk") + 1
class Data(list):
    def __getitem__(self, at):
        try: [lambda: x + 1, lambda: x * 2, x.cpu, lambda: torch.ones(3).to("vk")][at]()
        except pumice.DeviceError as error: return "spawn" in str(error)
print(*map(bool, torch.utils.data.DataLoader(Data(range(4)), num_workers=1)), (x + 1).tolist())
"""
    assert script(saved, code) == ["True True True True [3.0, 3.0, 3.0]"]


def test_a_fork_before_first_use_is_fine(saved):
    code = "pumice.load\nif os.fork(): os.wait()\nprint(pumice.load(path)(ids).shape)"
    assert script(saved, code) == ["(8, 4)"] * 2


def test_exit_destroys_what_is_left_even_with_work_queued(saved):
    code = """
def last():
    try: program(ids)
    except pumice.DeviceError as error: print("exiting" in str(error))
    program.close()
    print(context.is_closed and not context._finalizers, result.sum() == total)
atexit.register(last)
program = pumice.load(path)
context, result = program._main.device._context, program(np.arange(5000) % 50)
total, queued = result.sum(), [program(pumice.tensor(ids)) for _ in range(5)]
queued.append(queued)
"""
    assert script(saved, code) == ["True", "True True"]


def test_exit_while_a_daemon_thread_calls(saved):
    code = """
program = pumice.load(path)
def work():
    try:
        while True: program(ids)
    except pumice.DeviceError: pass
threading.Thread(target=work, daemon=True).start(); time.sleep(0.5)
"""
    assert script(saved, code) == []


def test_a_real_ctrl_c_during_calls(saved):
    code = """
program = pumice.load(path)
want, large = program(ids), np.arange(5000) % 50
signal.signal(signal.SIGVTALRM, signal.default_int_handler)
for turn in range(200):
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3)
        while True: program(large)
    except KeyboardInterrupt:
        assert np.array_equal(program(ids), want)
print("right")
"""
    assert script(saved, code) == ["right"]


@pytest.mark.parametrize(("what", "count"), [("calls", 10_000), ("shapes", 1000), ("loads", 200)])
@pytest.mark.slow
def test_memory_stays_flat(driver, saved, streamed, what, count):
    program, ids = pumice.load(saved[0]), np.arange(5000) % 50
    work = {
        "calls": lambda turn: program(ids[:8]) if turn % 4 else program(pumice.tensor(ids[:8])).numpy(),
        "shapes": lambda turn: program(ids[: 2 + turn]),
        "loads": lambda _: pumice.load(saved[0])(ids[:8]),
    }[what]

    def after(turns):
        for turn in turns:
            work(turn)
        streamed.clear()
        gc.collect()
        sys._clear_type_cache()  # which keeps up to 4,096 names of attributes
        device = open_device()
        reserved = device.local_heap.reserved_bytes + device.host_heap.reserved_bytes
        return sys.getallocatedblocks(), (reserved, driver.live, driver.calls["vkAllocateCommandBuffers"])

    step = count // 5
    blocks, on_device = zip(*(after(range(at, at + step)) for at in range(0, count, step)), strict=True)
    assert all(later == on_device[0] for later in on_device)
    # Keeping one object at each turn would add `step` to every stretch. Other threads may add a few to some.
    assert statistics.median(b - a for a, b in itertools.pairwise(blocks)) < step / 2
