import pytest
from support import serving

import pumice


@pytest.fixture(scope="session")
def words():
    return serving.tokenizer()


@pytest.fixture(scope="session")
def lm():
    return pumice.CausalLM(serving.model(), 512)


@pytest.fixture(scope="package")
def client(lm, words):
    """Its cache is too small for four long texts."""
    app = pumice.openai_app(
        lambda: lm, "tiny", tokenizer=words, max_sequences=4, max_waiting=60, cache_tokens=512
    )
    with serving.serving(app) as client:
        yield client
        assert serving.until(client.is_idle)
