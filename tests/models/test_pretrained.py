"""Stock transformers models with their published weights, wholly on the GPU."""

import pytest
import skimage.data
import torch
import torch.nn.functional as F
import transformers
from support.oracle import kernels, largest_live_bytes, relative_error

import pumice

pytestmark = pytest.mark.slow
PRECISIONS = pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("fp16", 1e-2)])


@PRECISIONS
def test_resnet50(precision, tolerance):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    cat = torch.tensor(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255
    pixels = (F.interpolate(cat, (224, 224), mode="bilinear") - 0.45) / 0.225
    program = pumice.compile(model, (torch.zeros_like(pixels),), precision=precision, fallback=False)
    logits = program(pixels).logits
    assert relative_error(logits, model(pixels).logits) < tolerance
    assert "cat" in model.config.id2label[int(logits.argmax())]
    assert kernels(program).count("conv") == 53
    assert program.report.dispatches <= 58
    assert program.report.activation_bytes <= 1.25 * largest_live_bytes(program)


@PRECISIONS
def test_bert_with_a_padded_mask(precision, tolerance):
    name = "google-bert/bert-base-uncased"
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(name).eval(),
        transformers.AutoTokenizer.from_pretrained(name),
    )

    def encode(*texts):
        return dict(tokenizer(list(texts), padding="max_length", max_length=20, return_tensors="pt"))

    program = pumice.compile(model, (), encode("One", "Two words"), precision=precision, fallback=False)
    inputs = encode("Pumice is a volcanic rock so full of bubbles that it floats.", "It is light.")
    got, want = program(**inputs), model(**inputs)
    assert type(got) is type(want)
    assert relative_error(got.last_hidden_state, want.last_hidden_state) < tolerance
    assert relative_error(got.pooler_output, want.pooler_output) < tolerance
    assert program.report.activation_bytes <= 1.25 * largest_live_bytes(program)
    assert precision is None or program.report.dispatches <= 100
    assert (program.report.copies, program.report.cpu_ops) == (0, [])
    assert program.report.weight_bytes <= sum(p.numel() for p in model.parameters()) * (
        2.01 if precision else 4
    )
