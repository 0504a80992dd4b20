"""The checks of a text model."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from transformers import AutoModelForCausalLM

from benchmarks.gpu import long_prompt, timing
from benchmarks.gpu.report import Report
from benchmarks.gpu.scale import NOISE, Scale, Shape, word_tokenizer
from benchmarks.gpu.subject import Subject, answers, token_logprobs
from tests.support.drafting import always_drafting
from tests.support.quantised_checkpoints import save_quantised
from tests.support.rows import answer, beams, drain, greedy, sampled, scored
from tests.support.tiny import add_predictor, edit_json, save_model
from tokenloom import Client
from tokenloom_model.backends.cuda.runner import graphs
from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.offload.offloader import open_offloader
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Prompt, Row
from tokenloom_model.settings import WorkerSettings


def run(name: str, folder: Path, scale: Scale, rounds: int, report: Report) -> None:
    shape = scale.models[name]
    _save(folder, shape.model_type or name, shape)
    cache_tokens = max(*scale.rows, 16) * (sum(scale.timed_tokens) + BLOCK_SIZE)
    cache_tokens = max(cache_tokens, 2 * scale.long_prompt * shape.long)
    for precision in shape.precisions:
        with report.section(precision):
            subject = Subject(folder, scale, cache_tokens, precision=precision)
            subject.report_kernels(report)
            check_parity(subject, report)
            check_exactness(subject, report)
            if precision != shape.precisions[-1]:
                continue
            check_picks(subject, report)
            check_offload(subject, report)
            if shape.drafts:
                check_drafts(subject, report)
            if shape.long:
                long_prompt.check(subject, report)
            with subject.served() as client:
                check_service(subject, client, report)
                if shape.timed and rounds:
                    cublas = Subject(folder, scale, cache_tokens, precision=precision, cublas=True)
                    with report.section("--cublas"):
                        check_parity(cublas, report)
                    timing.compare(name, subject, cublas, client, rounds)
                    if shape.long:
                        both = {"Tokenloom": subject, "with --cublas": cublas}
                        long_prompt.compare(both, shape.options, rounds)
    if shape.rounded:
        with report.section("int4"):
            subject = Subject(folder, scale, cache_tokens, precision="int4")
            subject.report_kernels(report)
            check_rounded(subject, report)
            check_exactness(subject, report)


def _save(folder: Path, model_type: str, shape: Shape) -> None:
    """Its config names the last precision, so that a service takes that by default."""
    options = shape.options | {"noise": NOISE}
    options["tokenizer"] = word_tokenizer(options["vocab_size"])
    if shape.quantised:
        model = save_quantised(folder, shape.quantised, model_type, **options)
        model.save_pretrained(folder / "widened")
    else:
        model = save_model(folder, model_type, **options)
    if model_type.startswith("qwen3_5"):
        add_predictor(folder, model)
    edit_json(folder / "config.json", dtype=shape.precisions[-1])


def check_parity(subject: Subject, report: Report) -> None:
    """Over prompts in chunks and the tokens decoded after them."""
    scale = subject.scale
    rules, prompts = Rules(scale.new_tokens, alternatives=0), map(subject.prompt, scale.lengths)
    rows: list[Row] = [
        SingleRow(Prompt(ids, score_from=1), rules, SamplingParams(1.0)) for ids in prompts
    ]
    ours = []
    for outputs, _, logprobs in answers(subject.engine(), rows):
        decoded = [choice.logprob for choice in outputs[0]]
        ours += [logprob.value for logprob in (*logprobs, *decoded)]

    def theirs(dtype: torch.dtype) -> torch.Tensor:
        model = subject.peer(AutoModelForCausalLM, dtype)
        return torch.cat([token_logprobs(model, row.sequences[0].tokens) for row in rows])

    subject.report_parity(report, ours, theirs)


def check_offload(subject: Subject, report: Report) -> None:
    prompt = subject.prompt(3 * BLOCK_SIZE + 1)

    def ask(engine: Any, ids: list[int]) -> tuple[Any, bool]:
        engine.add(row := sampled(ids, 2, temperature=1.0))
        return answer(drain(engine), row), bool(row.cached_tokens)

    def engine(**settings: Any) -> Any:
        made = subject.engine()
        details = made.scheduler, subject.runner, "", 60.0
        made.offloader = open_offloader(WorkerSettings(**settings), *details)
        return made

    with tempfile.TemporaryDirectory() as folder:
        cold, _ = ask(engine(prefix_cache_dir=Path(folder), prefix_cache_host_mib=0), prompt)
        for store in subject.runner.stores:
            store.zero_()
        found = ask(engine(prefix_cache_dir=Path(folder), prefix_cache_host_mib=0), prompt)
    report.check("the same bits from blocks read from disk", found == (cold, True))
    ask(spilling := engine(prefix_cache_host_mib=1024), prompt)
    pool = spilling.scheduler.blocks
    pool.max_unused = 0
    pool.release([])  # Evicts them all.
    drain(spilling)
    report.check("the same bits from the host's memory", ask(spilling, prompt) == (cold, True))


def check_rounded(subject: Subject, report: Report) -> None:
    """Wrong weights would be off by more than the log-probabilities' own spread."""
    prompt = subject.prompt(max(*subject.scale.lengths, 8))
    ((_, _, logprobs),) = answers(subject.engine(), [scored(prompt, 1)])
    ids = torch.tensor(prompt, device=subject.scale.device)
    model = subject.peer(AutoModelForCausalLM, torch.float32)
    whole = model(ids[None, :-1]).logits[0].log_softmax(1)
    expected = whole.gather(1, ids[1:, None]).flatten().cpu()
    misses = torch.tensor([each.value for each in logprobs]) - expected
    share = misses.square().mean().sqrt().item() / whole.std().item()
    detail = f"off by {share:.0%} of their spread"
    report.check("log-probabilities stay near those of the floats", share < 0.5, detail)


def _mixed(prompts: list[list[int]], new_tokens: int) -> list[Row]:
    rules = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "alternatives": 2}
    return [
        *(greedy(prompt, new_tokens, alternatives=2) for prompt in prompts),
        beams(prompts[-1], new_tokens, 2, no_repeat_ngram_size=2, **rules),
        sampled(prompts[0], new_tokens, temperature=0.9, top_k=50, top_p=0.8, seed=7),
    ]


def _allocations() -> int:
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def check_exactness(subject: Subject, report: Report) -> None:
    scale, compiled = subject.scale, list[Any]()
    prompts = [subject.prompt(length) for length in scale.lengths]
    before = _allocations()
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **details: compiled.append(details["repr"])
        rows = _mixed(prompts, scale.new_tokens)
        alone = [answers(subject.engine(), [row])[0] for row in rows]

        def same(claim: str, engine: Any, others: tuple[Row, ...] = ()) -> None:
            found = answers(engine, [*others, *_mixed(prompts, scale.new_tokens)])
            report.check(f"the same bits {claim}", found[len(others) :] == alone)

        lengths = [1 + index % 40 for index in range(scale.crowd)]
        crowd = (greedy(subject.prompt(n), min(n, scale.new_tokens)) for n in lengths)
        same("in a crowd", subject.engine(), tuple(crowd))
        few_blocks = max(map(subject.engine(step_tokens=7).scheduler.peak_blocks, rows))
        same("in small chunks and a tight cache", subject.engine(few_blocks, step_tokens=7))

        # What a worker does that takes over a stream: its tokens so far come as a prompt.
        last = len(prompts) - 1
        tokens, decoded = rows[last].sequences[0].tokens, alone[last][0][0]
        ((_, _, reread),) = answers(subject.engine(), [scored(tokens, len(prompts[last]))])
        holds = reread == [choice.logprob for choice in decoded]
        report.check("the same bits for a token decoded and read as a prompt", holds)

    allocations = _allocations() - before
    detail = f"{len(compiled)} compilations, {allocations} allocations"
    report.check("nothing compiles or allocates once ready", not (compiled or allocations), detail)
    with mock.patch.object(graphs, "capture", lambda works, device: works):
        eager = subject.model.new_runner(subject.blocks, subject.limits)
    eager.overlaps = False
    same("from plain launches, a step at a time", subject.engine(runner=eager))


def check_drafts(subject: Subject, report: Report) -> None:
    new_tokens = subject.scale.new_tokens + 2
    repeating = {"logit_bias": {5: 50.0, 6: 50.0}, "frequency_penalty": 0.4, "alternatives": 2}

    def rows() -> list[Row]:
        drawn = sampled([3], new_tokens, temperature=0.9, seed=7)
        return [greedy([5, 6, 5, 5, 6, 6, 5], new_tokens, **repeating), drawn]

    plain = answers(subject.engine(), rows())
    own = "its predictor" if subject.runner.draft_copy else "lookup"
    for source, settings in {
        own: {},
        "a draft model": {"draft_model": str(subject.folder)},
    }.items():
        engine = subject.drafting_engine(**settings)
        with always_drafting(3):
            same = answers(engine, rows()) == plain
        assert engine.speculator
        counts = engine.speculator.counts
        detail = f"{counts.accepted} of {counts.tokens} tokens held"
        report.check(f"the same bits with drafts by {source}", same and counts.tokens > 0, detail)


def check_picks(subject: Subject, report: Report) -> None:
    filters = [{}, {"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.02}, {"top_k": 9, "top_p": 0.7}]
    draws = [
        SamplingParams(
            temperature, **each, seed=2**64 - 1 - index, sequence_index=1, position=index
        )
        for temperature in (0, 0.7, 1e-44, 3)
        for index, each in enumerate(filters)
    ]
    logits = torch.randn(len(draws), subject.card.vocab_size) * 3
    logits[::3] = logits[::3].round()  # Ties.
    ops, reference, placed = subject.ops, ReferenceOps(), logits.to(subject.ops.device)
    tokens = ops.sample(placed, draws).cpu()
    report.check("draws equal the specification", tokens.equal(reference.sample(logits, draws)))
    best = ops.top_k(placed[:2], 20)[0].cpu()
    report.check(
        "the best tokens equal the reference's", best.equal(reference.top_k(logits[:2], 20)[0])
    )


def check_service(subject: Subject, client: Client, report: Report) -> None:
    (model,) = client.list_models()
    listed, expected = (model.backend, model.precision, model.exact), subject.ops.name
    report.check(
        "ListModels, with the default flags",
        listed == (expected, subject.settings.precision, True),
        str(listed),
    )
    new_tokens = subject.scale.new_tokens
    prompts = [subject.prompt(length) for length in subject.scale.lengths]
    served = client.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True, logprobs=0)
    local = answers(subject.engine(), [greedy(p, new_tokens, alternatives=0) for p in prompts])
    report.check(
        "the gateway's answers have the bits of this process's",
        [list(zip(each.token_ids, each.outputs[0].logprobs, strict=True)) for each in served]
        == [[(c.token, c.logprob.value) for c in outputs[0]] for outputs, _, _ in local],
    )
