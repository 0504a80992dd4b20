"""OpenVINO GenAI's continuous batching pipeline."""

from functools import cached_property
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.peers.arrivals import replay
from benchmarks.quality import Prediction, from_logits
from benchmarks.workload import THREADS, Job, Request

# Left alone, it quantizes the KV cache, and computes in bfloat16 where the processor can.
_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
CACHE_GB = 5  # Holds every request of the longest section, so none is preempted.
STEP_TOKENS = 1024


def _tensor(ids: list[int]) -> openvino.Tensor:
    return openvino.Tensor(np.array([ids], np.int64))


def _greedy(new_tokens: int) -> genai.GenerationConfig:
    return genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)


class OpenVINO:
    def __init__(self, model: Path, precision: str):
        self._model = model
        self._properties = {"INFERENCE_NUM_THREADS": THREADS}
        self._properties |= _FLOAT32 if precision == "float32" else {}
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = CACHE_GB
        scheduler.max_num_batched_tokens = STEP_TOKENS
        self._pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", self._properties)

    def generate(self, job: Job) -> list[list[int]]:
        prompts = [_tensor(prompt.ids) for prompt in job.prompts]
        results = self._pipeline.generate(prompts, [_greedy(job.new_tokens)] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    def answer(self, requests: list[Request]) -> list[list[int]]:
        pipeline, handles = self._pipeline, []

        def add(request: Request) -> None:
            prompt, settings = _tensor(request.prompt.ids), _greedy(request.new_tokens)
            handles.append(pipeline.add_request(len(handles), prompt, settings))

        replay(requests, add, pipeline.has_non_finished_requests, pipeline.step)
        return [handle.read_all()[0].generated_ids for handle in handles]

    @cached_property
    def _plain(self) -> openvino.InferRequest:
        """The pipeline gives no logits, so this is the same file with the same properties."""
        file = self._model / "openvino_model.xml"
        return openvino.Core().compile_model(file, "CPU", self._properties).create_infer_request()

    def weight_bytes(self, _: None) -> int:
        return (self._model / "openvino_model.bin").stat().st_size

    def predict(self, ids: list[int]) -> Prediction:
        return from_logits(self.logits(ids), ids)

    def logits(self, ids: list[int]) -> np.ndarray:
        self._plain.reset_state()
        inputs = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return self._plain.infer(inputs)["logits"][0]
