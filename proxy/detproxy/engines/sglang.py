"""SGLang."""

from types import MappingProxyType

from detproxy.dialects.anthropic import MESSAGES
from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json, number
from detproxy.dialects.openai import CHAT, COMPLETIONS
from detproxy.dialects.responses import RESPONSES
from detproxy.dialects.sglang import SGLANG_GENERATE
from detproxy.engines.base import (
    Decoding,
    Description,
    Engine,
    Pages,
    Routes,
    drawn,
    listed_models,
    owned_by,
)
from detproxy.engines.openai import V1_ROUTES

_ROUTES: Routes = {
    **V1_ROUTES,
    "/generate": (SGLANG_GENERATE,),
    "/invocations": (CHAT, COMPLETIONS),
}


class Sglang(Engine):
    name = "sglang"
    routes = _ROUTES
    probes = ("/v1/models", "/model_info")
    build_probes = ("/server_info",)
    older_paths = MappingProxyType(
        {f"/{name}_info": f"/get_{name}_info" for name in ("model", "server")}
    )
    health = "/ready"  # its `/health` runs a generation
    key_headers = ("x-sglext-return-input-ids", "x-sglext-return-output-ids", "x-body-compressed")
    state_fields = ("session_params",)
    weight_updates = ("/load_lora_adapter", "/unload_lora_adapter", "/update_weights_from_")
    solo_flags = "--max-running-requests 1 --disable-radix-cache --chunked-prefill-size -1"
    invariant_flags = "--enable-deterministic-inference"

    def recognises(self, pages: Pages) -> bool:
        return owned_by(pages, "sglang")

    def describe(self, pages: Pages) -> Description:
        info = pages["/model_info"]
        identity = f"{info['model_path']}@{info.get('weight_version') or 'default'}"
        if (tokenizer := info.get("tokenizer_path")) not in (None, info["model_path"]):
            identity += f"+{tokenizer}"
        server = pages.get("/server_info", {})
        models = {str(model["id"]): identity for model in listed_models(pages)}
        return Description(identity, models, str(server.get("version", "unknown")))

    def decoding(self, dialect: Dialect, body: Json, defaults: Json) -> Decoding:
        given = body.get(dialect.parameters) if dialect.parameters else body
        each = given if isinstance(given, list) and given else [given]  # one for each prompt
        found = {_decoding(dialect, options) for options in each}
        return max(found, key=list(Decoding).index)

    def greedy_rule(self, dialect: Dialect) -> str:
        return "`temperature` below 1e-6, or `top_k: 1`"


def _decoding(dialect: Dialect, options: object) -> Decoding:
    if not isinstance(options, dict) or options.get("beam_width"):
        return Decoding.SAMPLED
    temperature = number(options.get("temperature"))
    if (temperature is not None and 0 <= temperature < 1e-6) or number(options.get("top_k")) == 1:
        return Decoding.GREEDY
    return (
        Decoding.SAMPLED if dialect in (RESPONSES, MESSAGES) else drawn(options.get(dialect.seed))
    )
