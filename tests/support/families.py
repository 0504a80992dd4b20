"""Tiny models with the real chat templates of each family, and a gateway's work done in process.

The templates come with llama.cpp's converter, which `make llama-cpp` installs.
"""

import asyncio
import json
import random
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import tiny
from tokenloom.client.requests import generate_requests
from tokenloom.runtime.grammars import Grammars
from tokenloom.runtime.guiding import constraint_of
from tokenloom.runtime.matching import Matchers, allows
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Job
from tokenloom_gateway.dispatch.catalog import Route
from tokenloom_gateway.dispatch.encoding import BatchingEncoder
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.generation.outputs import Joined
from tokenloom_gateway.generation.planning import Planner
from tokenloom_gateway.structured.checker import run_check
from tokenloom_tokenizer.encoder import Encoder

TEMPLATES = Path(__file__).parents[2] / ".tools/llama.cpp/models/templates"
END = 2
USER = {"role": "user", "content": "Go on."}
_CHATML = "<|im_end|> <|im_start|>"
_TAGS = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
_MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [CALL_ID] [ARGS]"


class Family(NamedTuple):
    template: str
    format: str
    special: str  # The first ends an answer.
    plain: str = ""  # Added tokens that are not special.
    reasons: bool = False
    parallel: bool = True


FAMILIES = {
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", "hermes", _CHATML, _TAGS),
    "qwen3": Family("Qwen-Qwen3-0.6B", "hermes", _CHATML, _TAGS, True),
    "qwen3 with no markers": Family("Qwen-Qwen3-0.6B", "hermes", _CHATML, "", True),
    "llama3": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        "llama3",
        "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>",
        parallel=False,
    ),
    "mistral nemo": Family("mistralai-Mistral-Nemo-Instruct-2407", "mistral-list", _MISTRAL),
    "mistral small": Family("Mistral-Small-3.2-24B-Instruct-2506", "mistral-ids", _MISTRAL),
    "ministral": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512", "mistral", _MISTRAL + " [THINK] [/THINK]"
    ),
    "qwen3 coder": Family("Qwen3-Coder", "qwen-xml", _CHATML, _TAGS),
    "qwen3.5": Family("Qwen3.5-4B", "qwen-xml", _CHATML, _TAGS, True),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        "gemma4",
        "<|tool_response> <|turn> <turn|> <|think|>",
        '<|tool_call> <tool_call|> <tool_response|> <|"|> <|channel> <channel|>',
        True,
    ),
    "gemma4 with no markers": Family(
        "google-gemma-4-31B-it", "gemma4", "<|tool_response> <|turn> <turn|>", "", True
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        "gpt-oss",
        "<|call|> <|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        reasons=True,
        parallel=False,
    ),
}
# With no splitting into words, its tokens straddle the ends of tags, names and values.
_CORPUS = [
    *(f"call>{end}" for end in ("\n", '\n{"', "!", "\n<f")),
    *(f"ink>{end}" for end in ("\n", "\n\n", "{", "x")),
    *('{"name": "', '", "arguments": {"', '"}}\n</', '"], "', "\n\n", '": "!', "er>\n<par"),
    *("the cat sat", "naïve café, 日本語 🙈 12 34", "true, false, null", "|>,"),
]


def save(folder, family, template=None, **model):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=380,
        special_tokens=["<unk>", "<s>", *family.special.split()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_tokens(family.plain.split())
    tiny.save_model(folder, tokenizer=tokenizer, max_position_embeddings=50_000, **model)
    names = {"bos_token": "<s>", "eos_token": family.special.split()[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    source = template or (TEMPLATES / f"{family.template}.jinja").read_text()
    (folder / "chat_template.jinja").write_text(source)
    return folder


def tool(name, parameters=None, **more):
    function = {"name": name, "description": "Does it.", "parameters": parameters} | more
    return {"type": "function", "function": function}


def called(output):
    return [(call.name, call.arguments) for call in output.tool_calls]


class InProcess:
    """The tokenizer worker, the gateway's planning and parsing, and a worker's masks."""

    def __init__(self, folder):
        self.encoder = encoder = Encoder(folder)
        card, self.vocabulary = encoder.card, Vocabulary(encoder.definition)
        self.tokenizer = Tokenizer.from_str(encoder.definition)
        self._ordinary = Tokenizer(self.tokenizer.model)
        self._ordinary.pre_tokenizer = self.tokenizer.pre_tokenizer
        self.size = card.vocab_size
        grammars = Grammars(lambda: encoder.definition, card.vocab_size, card.end_tokens)
        self._matchers = Matchers(grammars)

        async def encode(items):
            return encoder.encode(items)

        async def check(request, caller):
            return run_check(request, grammars)

        facts = card.context_length, card.vocab_size, card.start_token, card.end_tokens, None
        model = ModelTokenizer("", BatchingEncoder(encode), self.vocabulary, *facts)
        registry = SimpleNamespace(kinds_of=lambda fingerprint: [])
        self._route, self._planner = Route("tiny", model, "workers"), Planner(registry)
        self._planner._formats._checkers = SimpleNamespace(run=check)

    def plan(self, messages=(USER,), **options):
        [request] = generate_requests([list(messages)], options, "")
        validation.check_request(request)
        return asyncio.run(self._planner.plan(request, self._route, Job(Caller("")), ""))

    def prompt(self, messages, **options):
        return self.vocabulary.decode(self.plan(messages, **options).prompt.ids)

    def guide(self, plan):
        if guide := constraint_of(self._matchers, plan.bounds):
            guide.prepare()
        return guide

    def ids(self, text):
        """Markers are tokens."""
        return self.tokenizer.encode(text).ids

    def spelt(self, text):
        """Markers are text."""
        return self._ordinary.encode(text).ids

    def allowed(self, guide, tokens):
        mask = guide.mask(tokens)
        return [token for token in range(self.size) if mask is None or allows(mask, token)]

    def walk(self, plan, seed, limit=300, liked=()):
        """Random tokens that the masks allow, with a taste for `liked` and for ending a value."""
        rng, guide, tokens = random.Random(seed), self.guide(plan), []
        signs = {token for sign in '"}],:\n' for token in self.spelt(sign)}
        signs |= {END, *self.vocabulary.added.values()}
        while len(tokens) < limit and tokens[-1:] != [END]:
            allowed = self.allowed(guide, tokens)
            assert allowed, (guide.problem, self.vocabulary.decode(tokens))
            if rng.random() < 0.25 and liked:
                phrase = self.ids(rng.choice(liked))
                if guide.accepted(tokens + phrase) == len(tokens + phrase):
                    for token in phrase:
                        if token in self.allowed(guide, tokens):
                            tokens.append(token)
                    continue
            preferred = sorted(signs.intersection(allowed)) if rng.random() < 0.4 else []
            tokens.append(rng.choice(preferred or allowed))
        return tokens

    def deltas(self, plan, tokens, step=1):
        text = plan.new_text(None, 0)
        for start in range(0, len(tokens), step):
            output = pb.Output(token_ids=tokens[start : start + step])
            if start + step >= len(tokens):
                ended = tokens[-1] == END
                output.finish_reason = pb.FINISH_REASON_EOS if ended else pb.FINISH_REASON_LENGTH
            text.fill(output)
            yield output
            if text.finished:
                return

    def read(self, plan, tokens):
        """The answer, which must be the same a token at a time, in threes and whole."""
        answers = []
        for step in (1, 3, len(tokens)):
            joined = Joined(pb.Output())
            for output in self.deltas(plan, tokens, step):
                joined.add(output)
            answers.append(joined.finish())
        assert answers[0] == answers[1] == answers[2]
        return answers[0]
