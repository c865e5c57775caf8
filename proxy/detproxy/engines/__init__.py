"""Inference servers, one file each: greedy rules, identity and quirks. No I/O."""

from detproxy.engines.base import Engine
from detproxy.engines.llamacpp import LlamaCpp
from detproxy.engines.openai import OpenAICompatible
from detproxy.engines.tgi import Tgi
from detproxy.engines.vllm import Vllm

# In the order of detection: an engine that imitates another comes before it.
ENGINES: dict[str, Engine] = {
    engine.name: engine for engine in (Tgi(), Vllm(), LlamaCpp(), OpenAICompatible())
}
