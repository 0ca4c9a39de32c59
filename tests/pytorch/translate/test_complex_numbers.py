"""Complex tensors as pairs of reals, and the FFT."""

import pickle

import numpy as np
import pytest
import torch
from support.oracle import assert_same, check, kernels, relative_error
from torch import fft

import pumice


def numbers(*shape):
    return torch.randn(*shape, dtype=torch.complex64)


def test_lengths_with_small_factors_and_with_large_ones():
    z, lengths = numbers(2, 3, 60), (1, 13, 34, 60)
    check(lambda z: [fft.fft(z, n, norm="ortho") for n in lengths], z, rtol=2e-6, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("length", [4096, 1009])
def test_long_transforms_are_as_accurate_as_pytorchs(length):
    x = torch.randn(2, length)
    found = pumice.compile(fft.rfft, (x,), fallback=False)(x)
    assert relative_error(torch.view_as_real(found), torch.view_as_real(fft.rfft(x.double()))) < 4e-7


@pytest.mark.slow
def test_an_audio_front_end_and_a_vocoders_head_keep_their_precision_under_fp16():
    window, time = torch.hann_window(400), torch.arange(4000)
    audio = (time * 0.3).sin() * 1000 + (
        time * 2.1
    ).sin()  # the quiet tone is below half's rounding of the loud

    def model(audio):
        spectrum = torch.stft(audio, 400, 160, window=window, return_complex=True)
        return spectrum[134].abs(), torch.istft(
            torch.polar(spectrum.abs(), spectrum.angle()), 400, 160, window=window
        )

    check(model, audio, precision="fp16", quantize="int8", rtol=1e-3, atol=2e-3)


def test_rotary_embeddings_with_a_complex_buffer_and_any_length():
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = torch.nn.Buffer(torch.polar(torch.ones(9, 4), torch.randn(9, 4)))

        def forward(self, x):
            return torch.view_as_real(
                torch.view_as_complex(x.unflatten(1, (4, 2))) * self.turns[: x.shape[0]]
            ).flatten(1)

    model, x = Rotary(), torch.randn(7, 8)
    program = check(model, x[:3], dynamic_shapes=({0: torch.export.Dim("n", max=8)},))
    assert_same(program(x), model(x))
    assert len(kernels(program)) == 1


def test_complex_arguments_and_results_of_every_kind():
    def model(z, w):
        return z.mul_(2j) / w.conj(), (z @ w.mT).abs()

    z, w = numbers(3, 4), numbers(4, 3).mH
    program, expected = pickle.loads(pickle.dumps(check(model, z, w))), model(changed := z.clone(), w)
    arrays = program(given := z.numpy().copy(), w.resolve_conj().numpy())
    assert_same([*map(torch.from_numpy, (*arrays, given))], [*expected, changed])
    with pytest.raises(pumice.InputError, match=r"got float32\[3, 4, 2\], expected complex64\[3, 4\]"):
        program(np.zeros((3, 4, 2), np.float32), w)


def test_quotients_and_roots_at_the_ends_of_the_range():
    parts = torch.tensor([0, -0.0, 1, -3, 1e-30, -1e30])
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    check(
        lambda z: (z / z.mT.flip(0).sgn(), z / z, z.sqrt(), z.abs(), z.angle(), z.log()), z, atol=0, rtol=1e-5
    )


def test_they_pass_to_the_cpu_and_back():
    z = numbers(3, 3)
    with pytest.warns(UserWarning, match="inv"):
        program = check(lambda z: (torch.linalg.inv(z * 2).conj() * z).real + 1, z, fallback=True)
    assert program.report.partitions == 3


def test_a_transform_of_a_dynamic_length_says_why_it_is_on_the_cpu():
    with pytest.raises(pumice.UnsupportedError, match="the length of its transform is dynamic"):
        check(lambda z: fft.fft(z), numbers(6), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
