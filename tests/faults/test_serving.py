"""The server, when its device is lost."""

import openai
import pytest
from support import serving

import pumice
from pumice.vulkan.binding import vk


def has_a_short_request(engine):
    return any(len(x.params.uniforms) < 500 for x in (*engine._arrived, *engine.scheduler.waiting))


@pytest.mark.slow
def test_requests_in_flight_get_an_error_and_the_next_is_served(driver, tmp_path):
    pumice.CausalLM(serving.model(), 512).save(path := tmp_path / "lm.pumice", serving.tokenizer())
    long = {"max_tokens": 500, "extra_body": {"ignore_eos": True}}
    with serving.serving(pumice.openai_app(lambda: pumice.load(path), "tiny", max_sequences=1)) as client:
        expected = client.complete("stone").choices
        next(running := client.complete("stone", n=9, stream=True, **long))
        with serving.paused(client):
            waiting = client.send("/v1/completions", {"prompt": "stone"})
            serving.until(lambda: has_a_short_request(client.app.state.service.backend.engine))
            path.rename(away := tmp_path / "away")
            driver.hooks["vkQueueSubmit"] = lambda *_: vk.VK_ERROR_DEVICE_LOST
        with pytest.raises(openai.APIError, match="was lost"):
            list(running)
        assert waiting.getresponse().status == 500
        driver.hooks.clear()
        assert [client.raw("/health")[0], client.raw("/v1/completions", {"prompt": "stone"})[0]] == [503, 503]
        away.rename(path)
        serving.until(lambda: client.raw("/health")[0] == 200)
        assert client.complete("stone").choices == expected and client.is_idle()
    del client.app
