"""One long prompt: its answer, and how near it comes to the GPU's limits."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.comparison import heading, row
from benchmarks.gpu.report import Report
from benchmarks.gpu.subject import Subject, answers
from benchmarks.gpu.timing import bandwidth, product_rate, seconds
from tests.support.rows import drain, greedy, scored
from tokenloom_model.cache.pool import BLOCK_SIZE


def check(subject: Subject, report: Report) -> None:
    scale = subject.scale
    prompt, claim = subject.prompt(scale.long_prompt), f"after {scale.long_prompt} tokens"
    ((outputs, _, _),) = answers(
        subject.engine(), [greedy(prompt, scale.new_tokens, alternatives=2)]
    )
    tokens = prompt + [choice.token for choice in outputs[0]]
    decoded = [choice.logprob for choice in outputs[0]]
    uneven = subject.engine(step_tokens=scale.step_tokens * 3 // 8)
    ((_, _, reread),) = answers(uneven, [scored(tokens, len(prompt))])
    report.check(f"{claim}, the same bits decoded and read in other chunks", reread == decoded)

    def theirs(dtype: torch.dtype) -> torch.Tensor:
        model, ids = (
            subject.peer(AutoModelForCausalLM, dtype),
            torch.tensor(tokens, device=scale.device),
        )
        cache = None
        for part in ids[None, : len(prompt) - 1].split(1024, 1):  # Float32 would hold all scores.
            cache = model(part, past_key_values=cache, logits_to_keep=1).past_key_values
        logits = model(ids[None, len(prompt) - 1 : -1], past_key_values=cache).logits[0]
        return logits.float().log_softmax(1).gather(1, ids[len(prompt) :, None]).flatten().cpu()

    claim += ", log-probabilities agree with transformers"
    subject.report_parity(report, [each.value for each in decoded], theirs, claim)


def compare(subjects: dict[str, Subject], options: dict[str, int], rounds: int) -> None:
    """Takes the options of a model whose head is its embedding, which a prompt hardly uses."""
    first = next(iter(subjects.values()))
    scale, width, model = first.scale, options["hidden_size"], first.model
    length, new_tokens = scale.long_prompt, scale.timed_tokens[1]
    weights = model.weight_bytes / first.ops.dtype.itemsize - options["vocab_size"] * width
    operations = 2 * length * (weights + options["num_hidden_layers"] * width * length)
    rate, speed = product_rate(scale.device, first.ops.dtype), bandwidth(scale.device)
    limit = speed / (model.weight_bytes + length * model.block_bytes / BLOCK_SIZE)
    heading(
        f"One row of {length} tokens, in process: tokens a second. A large product by torch does "
        f"{rate / 1e12:.0f} TFLOP/s.",
        *("engine", "reading", "of the tensor cores' rate", "decoding", "of the bandwidth limit"),
    )
    for name, subject in subjects.items():

        def time(new: int, subject: Subject = subject) -> float:
            def work(prompt: list[int]) -> None:
                drain(subject.engine(), greedy(prompt, new))

            return seconds(work, lambda: subject.prompt(length), rounds)

        reading = time(1)
        decoding = new_tokens / (time(1 + new_tokens) - reading)
        shares = f"{operations / reading / rate:.0%}", f"{decoding / limit:.0%}"
        row(name, f"{length / reading:.0f}", shares[0], f"{decoding:.0f}", shares[1])
    print()
