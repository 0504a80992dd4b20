"""A model worker's settings. The command line reads its defaults here, without loading torch."""

from dataclasses import dataclass

BACKENDS = ("auto", "cpu-avx512", "cpu-avx2", "cpu-portable", "reference")
DEVICE_PATTERN = r"auto|cpu|cuda(:[0-9]{1,3})?"
AUTO_PRECISION = "auto"  # The default on the command line: an export's own, or float32.
PRECISIONS = ("float32", "float16", "bfloat16", "int8")
SPECULATIONS = ("auto", "lookup", "off")


@dataclass(frozen=True)
class WorkerSettings:
    threads: int | None = None  # None: the cores available.
    precision: str = "float32"
    backend: str = "auto"
    device: str = "auto"
    cublas: bool = False
    step_tokens: int = 256
    max_sequences: int = 128
    kv_cache_tokens: int | None = None  # None: by memory_fraction.
    memory_fraction: float = 0.5
    prefix_cache: bool = True
    prefix_cache_tokens: int | None = None  # None: see startup.unused_blocks.
    speculation: str = "auto"
    draft_model: str | None = None  # A folder, once the command line has fetched it.
    screen_head: bool = True

    @property
    def own_draft(self) -> bool:
        """Whether to keep a rough copy of the model to draft with, where the back end has one."""
        return self.speculation == "auto" and not self.draft_model
