"""`make chaos`: random faults under a mixed load, with every answer checked. Loopback only."""

import argparse
import asyncio
import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.faults.havoc import Havoc
from tests.faults.streams import whole
from tests.support import tiny
from tests.support.processes import wait_until
from tokenloom import AsyncClient, TokenloomError

_OPEN_REQUESTS = 120
_REQUEST_SECONDS = 240


def random_request(chance):
    """How to call, the prompt, and the options."""
    words = tiny.CORPUS[0].split(" ")
    prompt = " ".join(chance.choices(words, k=chance.randint(1, 40)))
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
    rows_moved: int = 0
    problems: list = field(default_factory=list)


async def run(model, seed, requests, faults):
    chance, report = random.Random(seed), Report()
    load = [random_request(chance) for _ in range(requests)]
    with Havoc(model, chance) as havoc:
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
        calls = []
        for turn, name in enumerate(names):
            share = range(requests * turn // len(names), requests * (turn + 1) // len(names))
            calls += [asyncio.create_task(call(index)) for index in share]
            await asyncio.sleep(chance.uniform(0, 0.25))
            await asyncio.to_thread(havoc.inflict, name)
            report.faults[name] += 1
            while sum(not each.done() for each in calls) > _OPEN_REQUESTS / 2:
                await asyncio.wait(
                    [c for c in calls if not c.done()], return_when="FIRST_COMPLETED"
                )
        for index, got in enumerate(await asyncio.gather(*calls)):
            if isinstance(got, TokenloomError):
                report.problems.append(f"request {index} was lost: {got}")
            elif got != expected[index]:
                report.problems.append(f"request {index} changed: {load[index]}")
            else:
                report.answered += 1
        for client in clients:
            await client.close()
        report.problems += leftovers(havoc)
        logs = "".join(process.output() for process in havoc.every_process)
        report.rows_moved = sum(map(int, re.findall(r"(?:lost|left) with (\d+) rows", logs)))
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
    parser.add_argument("--faults", type=int, default=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_model(Path(folder))
        report = asyncio.run(run(folder, arguments.seed, arguments.requests, arguments.faults))
    for name, count in sorted(report.faults.items()):
        print(f"{count:4} x {name.replace('_', ' ')}")
    print(
        f"Seed {arguments.seed}: {report.answered} of {arguments.requests} answers unchanged "
        f"through {report.faults.total()} faults; {report.rows_moved} rows changed worker."
    )
    sys.exit("\n".join(report.problems) or None)


if __name__ == "__main__":
    main()
