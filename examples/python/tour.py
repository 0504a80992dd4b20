"""A tour of the Python client. Usage: python tour.py [HOST:PORT]"""

import asyncio
import sys

from tokenloom import AsyncClient, Client, TokenloomError

PROMPT = "Music has been very soothing"


def tour(client: Client) -> None:
    print("Streamed:", end=" ")
    for delta in client.stream(PROMPT, max_new_tokens=16):
        print(delta.text, end="", flush=True)
    print()

    # A list runs as one batch, and its answers come in its order.
    for answer in client.generate(["in this paper we", "we are trying to"], max_new_tokens=8):
        print("From a list:", repr(answer.text))

    # Every sampled answer reports its seed, and the same seed gives the same answer.
    drawn = client.generate(PROMPT, top_p=0.9, max_new_tokens=8)
    again = client.generate(PROMPT, top_p=0.9, max_new_tokens=8, seed=drawn.seed)
    print("Sampled:", repr(drawn.text))
    print("Same with its seed:", again.text == drawn.text)

    cities = [" Paris", " Rome"]
    scores = client.score(cities, context="The capital of France is")
    for city, score in zip(cities, scores, strict=True):
        print(f"Log-probability of{city}: {score.logprob:.3f}")

    try:
        client.generate(PROMPT, top_p=2)
    except TokenloomError as error:
        print("Refused:", error.code.name, error.message)


async def concurrently(address: str) -> None:
    """Calls that overlap join the same running batch."""
    async with AsyncClient(address) as client:
        short, long = await asyncio.gather(
            client.generate(PROMPT, max_new_tokens=4),
            client.generate(PROMPT, max_new_tokens=12, num_beams=4),
        )
    print("Greedy:", repr(short.text))
    print("Beam search:", repr(long.text))


if __name__ == "__main__":
    address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
    with Client(address) as client:
        tour(client)
    asyncio.run(concurrently(address))
