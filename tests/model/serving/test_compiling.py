import asyncio
import threading

from tests.support import tiny
from tests.support.formats import tiny_matchers
from tokenloom.runtime.matching import Matcher
from tokenloom_gateway.structured.translation import regex_grammar
from tokenloom_model.serving.compiling import Compiler, Unready

TOKENIZER = tiny.byte_level_tokenizer()


async def test_a_slow_grammar_holds_up_only_its_own_rows(monkeypatch):
    matchers, release, settled = tiny_matchers(TOKENIZER), threading.Event(), asyncio.Queue()
    slow, quick, compiled = regex_grammar("a"), regex_grammar("b"), matchers.grammars.compiled
    monkeypatch.setattr(
        matchers.grammars, "compiled", lambda g: (g != slow or release.wait(60)) and compiled(g)
    )
    compiler, done = Compiler(settled.put_nowait), asyncio.Event()
    for row in range(40):  # More batches than there are threads.
        compiler.start([Unready(row, Matcher(matchers, slow), [])], lambda: None)
    compiler.start([Unready("quick", Matcher(matchers, quick), [])], done.set)
    await done.wait()
    release.set()
    outcomes = [await settled.get() for _ in range(41)]
    assert outcomes == [{row: None} for row in ("quick", *range(40))]


async def test_an_unfit_row_is_given_its_cause():
    matchers, outcomes, done = tiny_matchers(TOKENIZER), {}, asyncio.Event()
    rows = [
        Unready(name, Matcher(matchers, regex_grammar(regex)), TOKENIZER.encode(text).ids)
        for name, regex, text in [("fit", "ab", "a"), ("astray", "ab", "b"), ("broken", "(", "")]
    ]
    Compiler(outcomes.update).start(rows, done.set)
    await done.wait()
    assert outcomes["fit"] is None
    assert "do not keep to the format" in str(outcomes["astray"])
    assert "unclosed group" in str(outcomes["broken"])
