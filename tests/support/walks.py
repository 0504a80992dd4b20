"""Random ways through a format's masks, and what a format makes of a given text."""

import json
import random

import numpy as np

from tests.support import tiny
from tests.support.formats import END, matcher, tiny_matchers
from tokenloom.runtime.matching import allows

TOKENIZER = tiny.byte_level_tokenizer()
MATCHERS = tiny_matchers(TOKENIZER)
CLOSERS = [END, *map(TOKENIZER.token_to_id, '"]},@.:/')]


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def walk(matcher, chance, favoured=(), length=120, bias=0.3):
    tokens = []
    while len(tokens) < length and END not in tokens[-1:]:
        choices = allowed(matcher.mask(tokens))
        closing = [token for token in favoured if token in choices]
        tokens.append(chance.choice(closing if closing and chance.random() < bias else choices))
    return tokens


def answers(schema, count=20, favoured=CLOSERS, bias=0.3):
    """Of that many walks, the texts of those that end."""
    checked = matcher(MATCHERS, schema)
    walks = (walk(checked, random.Random(seed), favoured, 300, bias) for seed in range(count))
    return [TOKENIZER.decode(tokens[:-1]) for tokens in walks if tokens[-1] == END]


def takes_text(checked, text):
    """Whether it is a whole answer."""
    tokens = TOKENIZER.encode(text).ids
    return allows(checked.mask(tokens), END)


def takes(checked, value):
    return takes_text(checked, json.dumps(value, ensure_ascii=False))
