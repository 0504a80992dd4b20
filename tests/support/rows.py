"""Short ways to make rows, and to read their events."""

from collections import defaultdict

from tokenloom_model.decoding.beams import BeamRow, BeamSettings
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Failure, Prompt, Update


def greedy(tokens, new_tokens, end_tokens=(), scope=b"", **rules):
    rules = Rules(new_tokens, end_tokens=frozenset(end_tokens), **rules)
    return SingleRow(Prompt(tokens, scope), rules)


def sampled(tokens, new_tokens, **draw):
    return SingleRow(Prompt(tokens), Rules(new_tokens, alternatives=2), SamplingParams(**draw))


def beams(tokens, new_tokens, width, end_tokens=(), **rules):
    rules = Rules(new_tokens, end_tokens=frozenset(end_tokens), **rules)
    return BeamRow(Prompt(tokens), rules, BeamSettings(width, returned=min(width, 2)))


def scored(tokens, score_from=1, new_tokens=0):
    return SingleRow(Prompt(tokens, score_from=score_from, alternatives=2), Rules(new_tokens))


def adapted(place, row):
    row.adapter, row.sequences[0].scope = place, bytes([place])
    return row


def drain(engine, *rows):
    for row in rows:
        engine.scheduler.add(row)
    events = []
    while not engine.idle:
        events += engine.step()
    return events


def updates(events):
    return [event for event in events if isinstance(event, Update)]


def answer(events, row):
    """All that a row said, in a form that does not depend on when it said it."""
    choices, endings = defaultdict(list), {}
    assert not [event for event in events if event.row is row and isinstance(event, Failure)]
    for update in updates(event for event in events if event.row is row):
        assert update.position == len(choices[update.index])
        choices[update.index] += update.choices
        endings[update.index] = update.finish, update.score
    return dict(choices), endings, row.prompt_logprobs


def bulk(row):
    row.bulk = True
    return row


def sent_by(caller, *rows, together=False):
    """The rows, as one caller's. Each is a request of its own unless they come `together`."""
    for row in rows:
        row.caller = caller.encode()
        row.request = rows[0].request if together else row.request
    return list(rows)
