"""How much work each section does."""

from dataclasses import dataclass

from benchmarks.workload import LARGE_MODEL, SECOND_MODEL


@dataclass(frozen=True)
class Sizes:
    prompt_tokens: int = 32
    new_tokens: int = 64
    streams: tuple[int, ...] = (1, 8, 32, 64)
    few_streams: tuple[int, ...] = (1, 8, 64)
    precision_streams: tuple[int, ...] = (1, 8, 32)
    crowd: int = 64
    requests: int = 128
    longest_prompt: int = 700
    longest_output: int = 200
    long_prompt: int = 900
    gap_streams: int = 16
    passages: int = 12
    passage_tokens: int = 256
    scored_lines: int = 256
    batch_rows: tuple[int, ...] = (5_000, 50_000)
    embedded_texts: int = 1000
    adapter_streams: int = 32
    many_adapters: int = 100
    clips: int = 16
    recording_seconds: int = 600
    sentences: int = 16
    large_model: str = LARGE_MODEL
    large_prompts: tuple[int, int] = (512, 4000)
    expert_layers: int = 12
    experts: int = 256
    host_rows: int = 256
    host_contexts: tuple[int, int] = (200, 8000)

    @property
    def shape(self) -> str:
        return f"{self.prompt_tokens} + {self.new_tokens} tokens"


QUICK = Sizes(
    prompt_tokens=8,
    new_tokens=4,
    streams=(1, 3),
    few_streams=(2,),
    precision_streams=(1, 2),
    crowd=2,
    requests=4,
    longest_prompt=24,
    longest_output=12,
    long_prompt=48,
    gap_streams=2,
    passages=2,
    passage_tokens=48,
    scored_lines=3,
    batch_rows=(200,),
    embedded_texts=4,
    adapter_streams=2,
    many_adapters=9,
    clips=2,
    recording_seconds=40,
    sentences=2,
    large_model=SECOND_MODEL,
    large_prompts=(24, 48),
    expert_layers=4,
    experts=16,
    host_rows=40,
    host_contexts=(20, 40),
)
