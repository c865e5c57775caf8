"""The data files, parsed. README.md says what each is."""

import json
from pathlib import Path

DATA = Path(__file__).parent


def load(name):
    return json.loads((DATA / name).read_bytes())


GREEDY_CASES = load("greedy-cases.json")
CLIENT_REQUESTS = load("client-requests.json")
RECORDINGS = {path.stem: load(path) for path in sorted(DATA.glob("llamacpp-recordings/*.json"))}
