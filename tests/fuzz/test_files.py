"""Each other parser gives a result or its own error, whatever it is fed."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from detproxy.answers.directives import parse_directives
from detproxy.answers.pin import CorruptRecord, decode
from detproxy.config import SettingsError, load
from detproxy.config.redis_url import parse_redis_url
from detproxy.dialects.openai import CHAT
from detproxy.divergence.golden import read_golden
from detproxy.divergence.prompts import read_prompts
from detproxy.routing.sagemaker import _EventStream
from detproxy.routing.transport import TransportError
from tests.data import DATA
from tests.fuzz.mutations import damaged, mutated, rounds
from tests.support.sagemaker import part

GATEWAY = (Path(__file__).parents[2] / "config" / "gateway.yaml").read_bytes()
FILES = {
    "settings": (
        lambda path: load({}, {}, path),
        yaml.safe_load(GATEWAY) | {"limits": {"body": "1MiB"}},
    ),
    "golden run": (
        lambda path: read_golden(path).references(),
        json.loads((DATA / "golden-format-1.json").read_bytes()),
    ),
    "prompts": (read_prompts, {"prompt": "Hi"}),
}
TEXTS = {
    parse_directives: b"pin, Strict,only-pinned",
    parse_redis_url: b"redis+sentinel://me:p%40ss@a:1,[::1]:2/name/3?prefix=p&sentinel_password=x",
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_read_or_refused_by_name(kind, tmp_path):
    (read, document), path, outcomes = FILES[kind], tmp_path / "file", set()
    for random in rounds(kind, 0.15):
        data = json.dumps(mutated(document, random, times=1)).encode()
        path.write_bytes(damaged(data, random) if random.random() < 0.3 else data)
        try:
            outcomes.add(bool(read(path)))
        except SettingsError as error:
            outcomes.add(not str(error))
    assert outcomes == {True, False}


@pytest.mark.parametrize("parse", TEXTS)
def test_a_text_is_parsed_or_refused(parse):
    refused = 0
    for random in rounds(parse.__name__):
        try:
            parse(damaged(TEXTS[parse], random).decode(errors="surrogateescape"))
        except ValueError:
            refused += 1
    assert refused


def test_a_damaged_record_is_never_taken_for_a_pin():
    record = (DATA / "pin-format-1.bin").read_bytes()
    key = record.partition(b'"key":"')[2].partition(b'"')[0].decode()
    assert decode(key, record).key == key
    for random in rounds("records"):
        if (data := damaged(record, random)) != record:
            with pytest.raises(CorruptRecord):
                decode(key, data)


async def test_a_damaged_event_stream_gives_only_payloads_that_were_sent():
    class Arriving:
        headers = ()

        def __init__(self, *chunks):
            self._chunks = [chunk for chunk in chunks if chunk]

        async def read(self):
            return self._chunks.pop(0) if self._chunks else b""

    payloads = [b"one", b"two", b"three"]
    for random in rounds("events"):
        data = damaged(b"".join(map(part, payloads)), random)
        cut = random.randint(0, len(data))
        stream = _EventStream(Arriving(data[:cut], data[cut:]), CHAT)
        with suppress(TransportError):
            while payload := await stream.read():
                assert payload in payloads
