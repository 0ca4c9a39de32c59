import gc

import pytest
from support.driver import Driver

from pumice.vulkan import open_device, opening
from pumice.vulkan.binding import vk


@pytest.fixture
def driver(watched, monkeypatch):
    """The test gets devices of its own. Once it has dropped them, nothing that they made may be left."""
    driver, opened = Driver(), {}
    monkeypatch.setattr(vk, "lib", driver)
    monkeypatch.setattr(opening, "_opened", opened)
    monkeypatch.setattr(opening, "_hung", [])
    yield driver
    driver.hooks.clear()
    open_device().queue.drain()
    opened.clear()
    for _ in range(3):
        gc.collect()
    assert not driver.live
