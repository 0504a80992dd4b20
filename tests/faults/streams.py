"""Streams of every kind, read in the background and compared with their undisturbed runs."""

import threading
from collections import defaultdict
from concurrent.futures import Future

from tests.support.processes import wait_until
from tokenloom_gateway.generation.outputs import joined_calls

LONG = {"max_new_tokens": 200, "ignore_eos": True}
KINDS = {
    "greedy": ("the cat", LONG | {"logprobs": 2, "prompt_logprobs": 1, "frequency_penalty": 0.5}),
    "sampled": ("a dog", LONG | {"seed": 7, "num_sequences": 3, "top_p": 0.9, "logprobs": 0}),
    "beams": ("naïve café", LONG | {"num_beams": 3, "num_sequences": 2, "logprobs": 1}),
    "stops": ("日本語", LONG | {"seed": 1, "stop": ["e never", "a never"], "min_new_tokens": 9}),
}


def whole(deltas):
    """All that a caller learns from a stream, however it was split."""
    outputs = defaultdict(lambda: ["", [], [], [], []])
    for output in (output for delta in deltas for output in delta.outputs):
        ending = [(output.finish_reason, output.score)] if output.finish_reason else []
        new = output.text, output.token_ids, output.logprobs, output.alternatives, ending
        outputs[output.index] = [a + b for a, b in zip(outputs[output.index], new, strict=True)]
    return {
        "outputs": dict(outputs),
        "reasoning": "".join(output.reasoning for d in deltas for output in d.outputs),
        "calls": list(joined_calls(c for d in deltas for o in d.outputs for c in o.tool_calls)),
        "first": [(d.fingerprint, d.seed, d.prompt_score) for d in deltas if d.fingerprint],
        "usage": [(d.usage.prompt_tokens, d.usage.generated_tokens) for d in deltas if d.usage],
    }


class Reader:
    def __init__(self, client, prompt, **options):
        self.deltas = []
        self._ended = Future()
        stream = client.stream(prompt, **{"timeout": 120} | options)
        threading.Thread(target=self._read, args=(stream,), daemon=True).start()

    def _read(self, stream):
        try:
            for delta in stream:
                self.deltas.append(delta)
            self._ended.set_result(None)
        except Exception as error:
            self._ended.set_exception(error)

    @property
    def ended(self):
        return self._ended.done()

    def under_way(self):
        wait_until(lambda: len(self.deltas) >= 2 or self.ended)
        assert not self.ended, self._ended.exception()
        return self

    def result(self):
        self._ended.result()
        return whole(self.deltas)


def start_all(client):
    return {kind: Reader(client, prompt, **options) for kind, (prompt, options) in KINDS.items()}


def under_way(client):
    return {kind: reader.under_way() for kind, reader in start_all(client).items()}


def moving_again(readers):
    seen = {reader: len(reader.deltas) for reader in readers.values()}
    wait_until(lambda: all(len(each.deltas) > count or each.ended for each, count in seen.items()))


def results(readers):
    return {kind: reader.result() for kind, reader in readers.items()}
