"""Redis behind TLS, passwords and Sentinels, and as a cluster."""

import asyncio
from urllib.parse import quote

import pytest

from detproxy.stores import store_at
from detproxy.stores.contract import StoreError
from tests.support.client import eventually
from tests.support.process import detproxy
from tests.support.redis import cluster_of, free_port, sentinels_of

STORED = "fwd=miss; stored"
PASSWORD = "s3cret@:/?#%+&"
ENCODED = quote(PASSWORD, safe="")
# As docs/stores.md gives them.
RULES = (
    "~detproxy:* +@read +@write +@scripting +@connection +info +cluster|slots -flushall -flushdb"
)


@pytest.fixture
def start(engine, start_proxy):
    return lambda url, **more: start_proxy(engine, store=url, timeouts={"store": 5}, **more)


async def warnings_of(url):
    store = store_at(url)
    try:
        return await store.warnings()
    finally:
        await store.close()


async def test_tls_needs_the_right_authority_and_name(start, start_redis, certify):
    (ca, certificate, key), port = certify("IP:127.0.0.1"), free_port()
    await start_redis(
        *("--tls-port", port, "--tls-ca-cert-file", ca),
        *("--tls-cert-file", certificate, "--tls-key-file", key),
    )
    own = f"ssl_certfile={certificate}&ssl_keyfile={key}"
    proxy = await start(f"rediss://127.0.0.1:{port}?{own}&ssl_ca_certs={ca}")

    assert (await proxy.post()).cache_status == STORED
    with pytest.raises(StoreError, match="certificate verify failed"):
        await warnings_of(f"rediss://127.0.0.1:{port}?{own}")
    with pytest.raises(StoreError, match="Hostname mismatch"):
        await warnings_of(f"rediss://localhost:{port}?{own}&ssl_ca_certs={ca}")


@pytest.mark.parametrize(
    ("credentials", "password"),
    [(f":{ENCODED}@", None), ("", PASSWORD), ("pins:other@", None), ("pins@", "other")],
)
async def test_a_password_comes_from_the_url_or_its_setting(
    credentials, password, start, start_redis
):
    redis = await start_redis(password=PASSWORD)
    await redis.command("ACL SETUSER", "pins", "on", ">other", *RULES.split())
    url = f"redis://{credentials}127.0.0.1:{redis.port}"
    proxy = await start(url, store_password=password)

    assert (await proxy.post()).cache_status == STORED
    assert await eventually(lambda: proxy.metric("store_bytes"))


async def test_a_wrong_password_is_reported_and_never_shown(engine, start, start_redis, caplog):
    caplog.set_level("INFO")
    redis = await start_redis(password="another")
    url = f"redis://:{ENCODED}@127.0.0.1:{redis.port}"
    refused = await (await start(url)).post(determinism="require")
    done = await detproxy("check", "--upstream", engine.url, "--store", url)
    log = str([vars(record) for record in caplog.records])

    assert (refused.status, done.returncode) == (503, 1)
    assert all("the password is wrong or missing" in text for text in (log, done.stdout))
    assert "s3cret" not in log + done.stdout + done.stderr + refused.body.decode()


async def test_sentinels_that_refuse_are_reported_without_their_password(start_redis):
    sentinel = await start_redis("--sentinel", password="another")
    url = f"redis+sentinel://:{ENCODED}@127.0.0.1:{sentinel.port}/pins?sentinel_password={ENCODED}"

    with pytest.raises(StoreError, match="no Sentinel names a primary") as raised:
        await warnings_of(url)
    assert "s3cret" not in str(raised.value)


async def test_only_a_server_that_syncs_each_write_gets_no_warning(start_redis):
    redis = await start_redis("--appendonly", "yes", "--maxmemory", "64mb")
    (warning,) = await warnings_of(redis.url)
    await redis.command("CONFIG SET", "appendfsync", "always")

    assert warning.startswith("appendfsync is everysec")
    assert await warnings_of(redis.url) == []


async def test_pins_outlive_a_sentinel_failover_and_pinning_resumes(start, start_redis):
    primary, replica, _, url = await sentinels_of(start_redis)
    proxy = await start(url)
    before = await proxy.post()
    assert any("a failover can lose" in warning for warning in await warnings_of(url))
    await eventually(lambda: replica.command("KEYS", "*:pin"))
    await primary.kill()

    async def pins_again():
        result = await proxy.post(max_tokens=1)
        assert result.status == 200
        return not result.unpinned

    await eventually(pins_again)
    after = await (await start(url)).post()
    assert (after.cache_status, after.text) == ("hit", before.text)
    assert len(await replica.command("KEYS", "*:pin")) == 2


async def test_a_cluster_spreads_pins_and_heals_after_a_node_was_down(start, start_redis):
    nodes, url = await cluster_of(start_redis, "--user", "pins", "on", ">other", *RULES.split())
    proxy = await start(url.replace("//", "//pins:other@"))

    async def ask(numbers):
        results = await asyncio.gather(*(proxy.post(max_tokens=number) for number in numbers))
        return {result.unpinned for result in results}

    async def healed():
        return await ask(range(30, 60)) == {None}

    assert await ask(range(30)) == {None}
    assert all([await node.command("DBSIZE") for node in nodes])
    with pytest.raises(StoreError, match="is part of a cluster"):
        await warnings_of(nodes[0].url)
    await nodes[0].kill()
    assert await ask(range(30, 60)) == {None, "store_unavailable"}
    await nodes[0].start()
    await eventually(healed)


async def test_a_dead_shard_keeps_no_purged_pin_of_another_alive(start, start_redis):
    nodes, url = await cluster_of(start_redis, "--cluster-require-full-coverage", "no")
    proxy = await start(url)

    async def ask(**options):
        return await asyncio.gather(*(proxy.post(max_tokens=n, **options) for n in range(1, 31)))

    await ask()
    purged = await nodes[1].command("DBSIZE")
    await nodes[0].kill()
    await nodes[1].command("FLUSHALL")

    async def only_those_are_gone():
        statuses = [result.status for result in await ask(determinism="only-pinned")]
        return statuses.count(200) == 30 - purged

    assert purged
    await eventually(only_those_are_gone)
