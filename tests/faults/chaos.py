"""`make chaos`: random faults under a mixed load, with every answer checked. Loopback only."""

import argparse
import asyncio
import itertools
import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.faults.havoc import Havoc
from tests.faults.streams import whole
from tests.support import families, tiny
from tests.support.formats import DIGIT, PERSON, record
from tests.support.processes import wait_until
from tokenloom import AsyncClient, TokenloomError

_OPEN_REQUESTS = 120
_REQUEST_SECONDS = 240
_WORDS = tiny.CORPUS[0].split(" ")
_TOOLS = [families.tool("person", PERSON), families.tool("digit", record(value=DIGIT))]
# As in conversations, many prompts begin alike, so that they are routed and read from disk.
_PASTS = [" ".join(random.Random(seed).choices(_WORDS, k=40)) for seed in range(30)]


def random_request(chance):
    """How to call, the prompt, and the options."""
    past = chance.choice([*_PASTS, *[""] * 20])[: chance.randint(50, 200)]
    prompt = past + " ".join(chance.choices(_WORDS, k=chance.randint(1, 12)))
    if chance.random() < 0.1:
        options = {"tools": _TOOLS, "tool_choice": "required", "reasoning_budget": 12}
        options |= {"seed": chance.getrandbits(40), "max_new_tokens": 150}
        return chance.choice(["stream", "unary"]), [{"role": "user", "content": prompt}], options
    options = {"max_new_tokens": chance.randint(1, 90), "ignore_eos": chance.random() < 0.7}
    sampled = {"seed": chance.getrandbits(40), "num_sequences": chance.choice([1, 1, 3])}
    options |= chance.choice(
        [
            {"repetition_penalty": chance.choice([1, 1.3])},
            sampled | {"top_p": 0.9, "frequency_penalty": 0.3},
            sampled | {"stop": ["e c", "at", "\N{REPLACEMENT CHARACTER}t"]},
            {"num_beams": 3, "num_sequences": chance.randint(1, 2)},
        ]
    )
    options |= chance.choice([{}, {}, {"logprobs": 2}, {"prompt_logprobs": 0}])
    options["priority"] = chance.choice(["interactive", "interactive", "bulk"])
    return chance.choice(["stream"] * 5 + ["exchange"] * 2 + ["unary", "score"]), prompt, options


async def answer(client, request):
    way, prompt, options = request
    if way == "score":
        return await client.score(prompt, timeout=_REQUEST_SECONDS)
    if way == "unary":
        return whole([await client.generate(prompt, timeout=_REQUEST_SECONDS, **options)])
    prompts = prompt if way == "stream" else [prompt]
    return whole([d async for d in client.stream(prompts, timeout=_REQUEST_SECONDS, **options)])


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    answered: int = 0
    calls: int = 0  # Of tools, in those answers.
    rows_moved: int = 0
    cache: Counter = field(default_factory=Counter)  # The workers' counts of prompt tokens.
    problems: list = field(default_factory=list)


async def run(folder, seed, requests, faults):
    """The requests are sent over and over while the faults last, and each at least once."""
    chance, report = random.Random(seed), Report()
    load = [random_request(chance) for _ in range(requests)]
    model = families.save(folder / "model", families.FAMILIES["qwen3.5"])
    with Havoc(model, folder / "cache", chance) as havoc:
        havoc.start_roles()
        names = havoc.draw(faults)
        addresses = [gateway.address for gateway in havoc.gateways]
        clients = [AsyncClient(each, retry_timeout=60) for each in (addresses, addresses[::-1])]
        places = asyncio.Semaphore(_OPEN_REQUESTS)

        async def call(index):
            async with places:
                try:
                    return await answer(clients[index % 2], load[index])
                except TokenloomError as error:
                    return error

        expected = await asyncio.gather(*map(call, range(requests)))
        numbers = itertools.count()

        async def keep_calling():
            while (number := next(numbers)) < requests or report.faults.total() < faults:
                got = await call(index := number % requests)
                if isinstance(got, TokenloomError):
                    report.problems.append(f"request {index} was lost: {got}")
                elif got != expected[index]:
                    report.problems.append(f"request {index} changed: {load[index]}")
                else:
                    report.answered += 1
                    report.calls += len(got["calls"]) if isinstance(got, dict) else 0

        async with asyncio.TaskGroup() as group:
            for _ in range(_OPEN_REQUESTS):
                group.create_task(keep_calling())
            for name in names:
                # Long enough for the rows that the last fault struck to have a new token.
                answered = report.answered + len(report.problems) + _OPEN_REQUESTS // 4
                while report.answered + len(report.problems) < answered:  # noqa: ASYNC110
                    await asyncio.sleep(chance.uniform(0, 0.25))
                await asyncio.to_thread(havoc.inflict, name)
                report.faults[name] += 1
        report.cache = havoc.cache_counts()
        for client in clients:
            await client.close()
        report.problems += leftovers(havoc)
        logs = "".join(process.output() for process in havoc.every_process)
        report.rows_moved = sum(map(int, re.findall(r'"failovers": ?(\d+)', logs)))
        report.problems += re.findall(r"Traceback.*(?:\n .*)*\n.*", logs)
    return report


def leftovers(havoc):
    """Workers stop first, so that only a row which no gateway has freed can hold them up."""
    store, problems = havoc.store(), []
    try:
        wait_until(lambda: not store.keys("tokenloom:batches:*"), 20)
    except AssertionError:
        problems.append("batches stay in Redis")
    for process in (*havoc.workers, *havoc.gateways):
        process.terminate()
        if process.wait() != 0:
            problems.append(f"process {process.pid} did not exit cleanly")
    for worker in havoc.workers:
        if "Handing over" in worker.output() or "with 0 blocks" not in worker.output():
            problems.append(f"worker {worker.pid} still held rows or blocks")
    return problems + [f"key {key} is left in Redis" for key in store.scan_iter()]


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=104)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        details = Path(folder), arguments.seed, arguments.requests, arguments.faults
        report = asyncio.run(run(*details))
    for name, count in sorted(report.faults.items()):
        print(f"{count:4} x {name.replace('_', ' ')}")
    print(
        f"Seed {arguments.seed}: {report.answered} answers with {report.calls} tool calls were "
        f"unchanged through {report.faults.total()} faults, and {report.rows_moved} rows changed "
        f"worker. Of {report.cache['queries']} prompt tokens {report.cache['hits']} were cached, "
        f"and {report.cache['restored']} were read from disk."
    )
    sys.exit("\n".join(report.problems) or None)


if __name__ == "__main__":
    main()
