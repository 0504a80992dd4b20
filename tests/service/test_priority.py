import asyncio

from tokenloom import AsyncClient


async def test_an_interactive_request_passes_a_job_that_fills_the_worker_and_the_queue(
    tiny_service,
):
    async with AsyncClient(tiny_service) as client:
        prompts = [[token] for token in range(3, 303)]
        job = client.stream(prompts, max_new_tokens=5000, ignore_eos=True, priority="bulk")
        started = set()
        while len(started) < 128:  # --max-sequences. None of them is near its end.
            started.add((await anext(job)).prompt_index)

        async def until_one_ends():
            async for delta in job:
                if delta.usage:
                    return

        ending = asyncio.create_task(until_one_ends())
        answer = await client.generate([7], max_new_tokens=3, ignore_eos=True)
        assert (len(answer.token_ids), ending.done()) == (3, False)
        ending.cancel()
        await asyncio.wait([ending])
