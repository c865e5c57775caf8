"""Text Generation Inference on AWS Neuron. Its `/info` is that of any TGI, so it must be named."""

from detproxy.dialects.base import Dialect
from detproxy.dialects.documents import Json
from detproxy.engines.base import Decoding
from detproxy.engines.tgi import Tgi


class TgiNeuron(Tgi):
    name = "tgi-neuron"
    solo_flags = (
        "--max-batch-size 1 --max-concurrent-requests 1, on a model exported for batch size 1"
    )

    def decoding(self, dialect: Dialect, body: Json, defaults: Json) -> Decoding:
        # A seed does not reach a device that samples by itself.
        return Decoding.GREEDY if self.asks_for_greedy(dialect, body) else Decoding.SAMPLED

    def greedy_rule(self, dialect: Dialect) -> str:
        return "`parameters` without `do_sample`" if dialect.parameters else "`temperature: 0`"

    # Every logprob is 0, and there are none of the prompt.

    def garbles_in_batches(self, dialect: Dialect, body: Json) -> bool:
        return False

    def scores_prompts(self, dialect: Dialect) -> bool:
        return False

    def with_top_logprobs(self, dialect: Dialect, body: Json) -> Json:
        return body
