"""Several models behind one proxy."""

import pytest

from detproxy.app import running
from detproxy.config import Settings
from tests.support.client import Client
from tests.support.wire import CHAT


@pytest.fixture
async def engines(start_engine):
    return await start_engine(model="small"), await start_engine(model="large", weights="other")


@pytest.fixture
async def proxy(engines, stack):
    backends = [
        {"name": "first", "upstream": [engines[0].url]},
        {"name": "second", "strict": [engines[1].url], "models": ["alias"]},
    ]
    settings = Settings(backends=backends, listen="127.0.0.1:0", admin="127.0.0.1:0")
    proxy = await stack.enter_async_context(running(settings))
    client = Client(proxy.url, proxy.admin_url)
    stack.push_async_callback(client.close)
    return client


async def listed(proxy, **headers):
    result = await proxy.request("GET", "/v1/models", headers=headers)
    return [model["id"] for model in result.json["data"]]


async def test_the_model_chooses_the_backend_and_any_other_goes_to_the_first(proxy, engines):
    for model in ("small", "large", "second", "alias", "unknown"):
        assert (await proxy.post(model=model)).cache_status == "fwd=miss; stored"
    await proxy.post({"messages": CHAT["messages"], "temperature": 0})
    await proxy.post(model="large", temperature=1)

    assert [[call.body.get("model") for call in engine.calls] for engine in engines] == [
        ["small", "unknown", None],
        ["large", "second", "alias", "large"],
    ]


async def test_a_backend_that_is_down_keeps_its_pins_its_listing_and_its_misses(proxy, engines):
    pinned = await proxy.post(model="large")
    await engines[1].stop()

    assert (await proxy.post(model="large")).body == pinned.body
    assert (await proxy.post(model="large", max_tokens=1)).status == 502
    assert await listed(proxy) == ["small", "large", "alias"]
    assert not engines[0].calls


@pytest.mark.parametrize("page", [404, {"data": 5}, {"data": ["x"]}, []])
async def test_an_engine_without_a_usable_list_is_listed_as_probed(proxy, engines, page):
    engines[0].pages["/v1/models"] = page

    assert await listed(proxy) == ["small", "large", "alias"]


async def test_the_list_has_every_backend_that_accepts_the_caller(proxy, engines):
    engines[1].api_key = "secret"
    assert await listed(proxy, Authorization="Bearer secret") == ["small", "large", "alias"]
    assert await listed(proxy) == ["small"]

    engines[0].api_key = "secret"
    assert (await proxy.request("GET", "/v1/models")).status == 401
