"""A model worker's settings. The command line reads its defaults here, without loading torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tokenloom.runtime.errors import FatalError

BACKENDS = ("auto", "cpu-avx512", "cpu-avx2", "cpu-portable", "reference")
DEVICE_PATTERN = r"auto|cpu|cuda(:[0-9]{1,3})?"
AUTO_PRECISION = "auto"  # See precision.py and backends/devices.py.
STORED = "stored"  # The precision of a quantised model whose weights are run as they are.
PRECISIONS = ("float32", "float16", "bfloat16", "int8", "int4", STORED)
ROUNDED_PRECISIONS = ("int8", "int4")
# An export in one of these is for the CPU, and `--device auto` stays there if one is asked for.
CPU_PRECISIONS = (*ROUNDED_PRECISIONS, STORED)
CODED_PRECISIONS = ("int4", STORED)  # Their cache is 16-bit unless another is asked for.
KV_PRECISIONS = (AUTO_PRECISION, "float32", "float16")
SPECULATIONS = ("auto", "lookup", "off")


class Sizes(NamedTuple):
    step_tokens: int
    max_sequences: int
    memory_fraction: float


CPU_SIZES = Sizes(256, 128, 0.5)
CPU_SPEECH_SIZES = CPU_SIZES._replace(step_tokens=768)  # Two steps to a clip.
CPU_POOLING_SIZES = CPU_SIZES._replace(step_tokens=2048)  # No stream waits for a step to end.
GPU_SIZES = Sizes(2048, 256, 0.9)
# Without graphs, a step allocates as it goes, and takes more with many rows than its trial showed.
EAGER_GPU_SIZES = GPU_SIZES._replace(memory_fraction=0.7)


class AutoFraction:
    """The device's default share of memory, or an equal part of it: `auto`, or `auto/2`.

    A process that divides memory between workers does not know which device they will find.
    """

    def __init__(self, parts: int = 1):
        self.parts = parts

    def __truediv__(self, parts: int) -> "AutoFraction":
        return AutoFraction(self.parts * parts)

    def __str__(self) -> str:
        return "auto" if self.parts == 1 else f"auto/{self.parts}"


@dataclass(frozen=True)
class WorkerSettings:
    threads: int | None = None  # None: the cores available.
    precision: str = AUTO_PRECISION
    kv_precision: str = AUTO_PRECISION
    backend: str = "auto"
    device: str = "auto"
    cublas: bool = False
    step_tokens: int | None = None  # None: the device's default.
    max_sequences: int | None = None  # Likewise.
    kv_cache_tokens: int | None = None  # None: by memory_fraction.
    memory_fraction: float | AutoFraction = AutoFraction()  # noqa: RUF009 (never changed)
    prefix_cache: bool = True
    prefix_cache_tokens: int | None = None  # None: see cache_size.py.
    prefix_cache_dir: Path | None = None
    prefix_cache_disk_mib: int = 20_480
    prefix_cache_host_mib: int | None = None  # None: see offload/offloader.py.
    speculation: str = "auto"
    draft_model: str | None = None  # A folder, once the command line has fetched it.
    screen_head: bool = True
    chat_template: Path | None = None  # Only the fingerprint has it.

    def __post_init__(self) -> None:
        if (
            self.prefix_cache_disk_mib != WorkerSettings.prefix_cache_disk_mib
            and not self.prefix_cache_dir
        ):
            raise FatalError(
                "--prefix-cache-disk-mib applies to --prefix-cache-dir, so give that too"
            )

    def sized_by(self, defaults: Sizes) -> "WorkerSettings":
        """With the sizes that were left to the device filled in."""
        return replace(self, **self.sizes(defaults)._asdict())

    def sizes(self, defaults: Sizes = CPU_SIZES) -> Sizes:
        fraction = self.memory_fraction
        if isinstance(fraction, AutoFraction):
            fraction = defaults.memory_fraction / fraction.parts
        step_tokens = self.step_tokens or defaults.step_tokens
        return Sizes(step_tokens, self.max_sequences or defaults.max_sequences, fraction)
