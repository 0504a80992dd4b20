"""Real tiny models, whose blocks go to disk or to the host's memory and come back."""

import hashlib
import random
import threading

import pytest

from tests.support import tiny
from tests.support.engines import NATIVE, Bench, random_prompts
from tests.support.overlapping import Overlapping
from tests.support.processes import SMOLLM2
from tests.support.rows import answer, beams, bulk, greedy, sampled, scored
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_model.offload import restoring
from tokenloom_model.offload.disk import DiskStore
from tokenloom_model.offload.offloader import BLOCK_FORMAT, open_offloader
from tokenloom_model.settings import WorkerSettings

FAMILIES = {
    "llama": {},
    "gemma3_text": tiny.GEMMA3,
    "phi3": tiny.phi3(),
    "qwen3_5_text": tiny.QWEN35,
    "gemma4_text": tiny.GEMMA4_SHARED,
}
PROMPT, OTHER = random_prompts([150, 150], tiny.VOCAB_SIZE)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in made.items():
        tiny.save_model(folder, family, **FAMILIES[family])
    return made


@pytest.fixture(scope="module")
def llama(folders):
    return Bench(folders["llama"])


def start(bench, folder, host_mib=0, fingerprint="f", seconds=10.0, overlaps=False, **sizes):
    """A new engine, as after a restart. `seconds` is what it believes a token to cost."""
    engine = bench.engine(**sizes)
    settings = WorkerSettings(prefix_cache_dir=folder, prefix_cache_host_mib=host_mib)
    engine.offloader = open_offloader(
        settings, engine.scheduler, engine.runner, fingerprint, seconds
    )
    engine.runner = Overlapping(engine.runner) if overlaps else engine.runner
    return engine


def run(engine, *rows):
    for row in rows:
        engine.add(row)
    events = []
    while not engine.idle:
        events += engine.step()
    pool = engine.scheduler.blocks
    assert pool.available == pool.size
    return [answer(events, row) for row in rows]


def ask(prompt=PROMPT):
    return sampled(prompt, 20, temperature=1.0, seed=1)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_engine_starts_warm_with_the_same_bits(folders, tmp_path, family, overlaps):
    bench = Bench(folders[family])
    cold = run(start(bench, tmp_path, overlaps=overlaps), first := ask())
    warm = run(engine := start(bench, tmp_path, overlaps=overlaps), second := ask())
    assert warm == cold
    expected = 128 if bench.model.layout.state_blocks else 144
    assert (first.cached_tokens, second.cached_tokens) == (0, expected)
    assert engine.offloader.restorer.restored_tokens == expected


def test_a_streams_own_tokens_are_saved_while_it_runs(llama, tmp_path):
    (engine := start(llama, tmp_path)).add(row := greedy(PROMPT, 100))
    while len(row.sequences[0].tokens) < 200:
        engine.step()
    engine.offloader.close(30)
    run(start(llama, tmp_path), moved := greedy(row.sequences[0].tokens, 5))
    assert moved.cached_tokens == 192


def test_every_kernel_reads_what_any_other_wrote(folders, tmp_path):
    rows = [ask() for _ in NATIVE]
    answers = [
        run(start(Bench(folders["llama"], backend), tmp_path), row)
        for backend, row in zip(NATIVE, rows, strict=True)
    ]
    assert answers == answers[:1] * len(NATIVE)
    assert [row.cached_tokens for row in rows] == [0] + [144] * (len(NATIVE) - 1)


@pytest.mark.integration
def test_what_a_stored_block_means_changes_only_with_the_format(tmp_path):
    run(
        start(Bench(fetch(ModelSource.parse(SMOLLM2), weights=True)), tmp_path),
        greedy(list(range(3, 20)), 1),
    )
    (path,) = tmp_path.glob("*/*/*")
    digest = hashlib.sha256(path.name.encode() + path.read_bytes()).hexdigest()[:16]
    assert (BLOCK_FORMAT, digest) == (1, "5c3591e36fd88951")


def test_other_scopes_fingerprints_and_bulk_work_leave_nothing_to_find(llama, tmp_path):
    run(start(llama, tmp_path), greedy(PROMPT, 1, scope=b"a"), bulk(greedy(OTHER, 1)))
    rows = greedy(PROMPT, 1, scope=b"b"), greedy(OTHER, 1), greedy(PROMPT, 1, scope=b"a")
    run(start(llama, tmp_path), *rows[:2])
    run(start(llama, tmp_path, fingerprint="g"), rows[2])
    assert [row.cached_tokens for row in rows] == [0, 0, 0]


def test_a_damaged_block_costs_only_what_follows_it_and_is_written_again(llama, tmp_path):
    cold = run(engine := start(llama, tmp_path), row := ask())
    disk, key = engine.offloader._to_disk._disk, row.sequences[0].key(4)
    with open(disk._path(key), "r+b") as file:
        file.write(b"junk")
    for cached in (64, 144):
        warm = run(start(llama, tmp_path), row := ask())
        assert (warm, row.cached_tokens) == (cold, cached)


def test_a_prefix_that_never_left_memory_is_put_back_on_disk(llama, tmp_path):
    run(engine := start(llama, tmp_path), ask())
    for path in tmp_path.glob("*/*/*"):
        path.unlink()
    engine.offloader._to_disk._touched_since -= 301
    run(engine, ask())
    run(start(llama, tmp_path), row := ask())
    assert row.cached_tokens == 144


def test_a_prefix_in_use_stays_on_a_disk_that_turns_over(llama, tmp_path):
    engine, chance = llama.engine(blocks=2000), random.Random(0)
    settings = WorkerSettings(prefix_cache_dir=tmp_path, prefix_cache_disk_mib=1)
    engine.offloader = open_offloader(settings, engine.scheduler, engine.runner, "f", 10.0)
    for _ in range(40):
        run(engine, greedy(last := PROMPT[:64] + chance.choices(range(3, 200), k=100), 2))
    run(start(llama, tmp_path), row := greedy(last, 2))
    assert row.cached_tokens == 160


def test_rows_with_one_prefix_read_it_once(llama, tmp_path, monkeypatch):
    run(start(llama, tmp_path), ask(), ask(PROMPT[:80] + OTHER))
    reads, read = [], DiskStore.read
    monkeypatch.setattr(DiskStore, "read", lambda self, key: reads.append(key) or read(self, key))
    run(start(llama, tmp_path), *(rows := [ask(), ask(), ask(PROMPT[:80] + OTHER)]))
    assert [row.cached_tokens for row in rows] == [144, 144, 224]
    assert len(reads) == len(set(reads)) == 18


def test_scored_tokens_are_computed_however_much_is_on_disk(llama, tmp_path):
    cold = run(start(llama, tmp_path), scored(PROMPT, 70))
    assert run(start(llama, tmp_path), row := scored(PROMPT, 70)) == cold
    assert row.cached_tokens == 64


def test_evicted_blocks_come_back_from_the_hosts_memory(llama):
    engine = start(llama, None, host_mib=1, blocks=13)
    cold = run(engine, ask())
    run(engine, ask(OTHER))
    assert run(engine, row := ask()) == cold
    assert row.cached_tokens == 144


def test_a_disk_that_hangs_holds_up_one_row_briefly_and_no_other(llama, tmp_path, monkeypatch):
    cold = run(start(llama, tmp_path), ask())
    woken, reads = threading.Event(), []
    monkeypatch.setattr(restoring, "_MOST_LOSS_SECONDS", 0.2)
    monkeypatch.setattr(DiskStore, "read", lambda self, key: reads.append(woken.wait()))
    engine = start(llama, tmp_path, seconds=0.0)
    assert run(engine, row := ask()) == cold
    run(engine, ask(OTHER))
    woken.set()
    assert row.cached_tokens == 0
    assert engine.offloader.restorer._breaker.open


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("seed", range(4))
def test_random_work_in_a_small_cache_changes_no_answer(folders, tmp_path, family, seed):
    def rows():
        chance = random.Random(seed)
        for _ in range(24):
            prompt = chance.choice([PROMPT, OTHER])[: chance.randint(20, 150)]
            prompt += chance.choices(range(3, 9), k=chance.randint(0, 40))
            yield chance.choice([ask(prompt), beams(prompt, 6, 2), scored(prompt, len(prompt) - 3)])

    bench, chance = Bench(folders[family]), random.Random(seed)
    expected = run(bench.engine(), *rows())
    for _ in range(2):
        sizes = {"blocks": 24, "states": 6, "step_tokens": 48, "overlaps": seed % 2}
        engine, work, events = start(bench, tmp_path, host_mib=1, **sizes), list(rows()), []
        for row in work:
            engine.add(row)
            engine.add(cancelled := ask(row.prompt.tokens))
            events += [event for _ in range(chance.randint(0, 6)) for event in engine.step()]
            engine.remove(cancelled)
        while not engine.idle:
            events += engine.step()
        assert [answer(events, row) for row in work] == expected
        assert engine.scheduler.blocks.available == engine.scheduler.blocks.size
