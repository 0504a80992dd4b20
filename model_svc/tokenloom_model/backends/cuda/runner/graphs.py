"""The sizes that steps are padded to, and the capture of their work as CUDA graphs."""

from collections.abc import Callable

import torch

# Takes nothing and returns nothing: all that varies lies in buffers on the device.
Work = Callable[[], None]


def ladder(most: int) -> list[int]:
    """Powers of two and, once padding starts to cost, the sizes halfway between them."""
    powers = [1 << exponent for exponent in range(most.bit_length())]
    halfway = [power * 3 // 2 for power in powers if power >= 32]
    return sorted({most, *(size for size in powers + halfway if size < most)})


def capture(works: list[Work], device: torch.device) -> list[Work]:
    """Returns what replays each work. The largest should come first: the rest reuse its memory.

    The graphs share their memory, so they must run one at a time and keep no result in it.
    """
    if device.type != "cuda":
        return works
    torch.cuda.synchronize(device)
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        for work in works:
            work()  # Compiles and loads its kernels, which a capture must not do.
    stream.synchronize()

    pool, replays = torch.cuda.graph_pool_handle(), list[Work]()
    for work in works:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        graph.replay()  # The first replay uploads the graph.
        replays.append(graph.replay)
    torch.cuda.synchronize(device)
    return replays
