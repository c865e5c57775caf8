"""An engine that never answers alike twice, names its model in each answer, and misbehaves."""

import asyncio
from collections import Counter
from time import monotonic

from tests.soak.checker import Generated
from tests.support.engine import ScriptedEngine


class UnrulyEngine(ScriptedEngine):
    def __init__(self, history, random):
        super().__init__(script=self._answer, weights="1")
        self.model = 1
        self.faults = Counter()
        self.arrivals = {}  # an event for each prompt that someone waits to see here
        self._history = history
        self._random = random
        self._garbled = set()

    def change_model(self):
        self.model += 1
        self.load(weights=str(self.model))

    async def _answer(self, call):
        self.calls.clear()
        prompt = call.body["messages"][0]["content"]
        fault = self._random.choices([None, "cut stream", "garbage", "error"], [85, 5, 5, 5])[0]
        # Garbage that comes twice, from an engine whose canary passes, is rightly pinned.
        if fault == "garbage" and (prompt in self._garbled or not prompt.startswith("question")):
            fault = None
        if arrival := self.arrivals.pop(prompt, None):
            fault = None
            arrival.set()
        self.faults[fault] += 1
        self._history.generated[call.number] = Generated(monotonic(), self.model, not fault)
        if fault == "error":
            return call.reply(500, {"error": {"message": "out of memory"}})
        await call.send(f"answer-{call.number}")
        await asyncio.sleep(0.2 if arrival else self._random.uniform(0, 0.02))
        if fault == "cut stream":
            return call.cut()
        if fault == "garbage":
            self._garbled.add(prompt)
        return await call.finish("!" * 300 if fault else " is all.")
