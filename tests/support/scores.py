"""Scripts for a scripted engine's unary chat answers that can have logprobs."""


def says(*pieces, logprob=-0.5, rivals=None):
    """`rivals` gives other tokens that were possible at each place, with their margins."""

    def entry(text, margin=0):
        return {"token": text, "logprob": logprob - margin}

    async def script(call):
        document = call.wire.document(pieces, "stop")
        if call.body.get("logprobs"):
            others = [entry(*rival) for rival in (rivals or {}).items()]
            content = [entry(text) | {"top_logprobs": [entry(text), *others]} for text in pieces]
            document["choices"][0]["logprobs"] = {"content": content}
        call.reply(200, document)

    return script
