"""The in-process engines on an embedding model, timed from texts to vectors."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workload import THREADS

_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


class SentenceTransformers:
    def __init__(self, folder: Path, batch_size: int):
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(THREADS)
        self._model, self._batch_size = SentenceTransformer(str(folder), device="cpu"), batch_size

    def embed(self, texts: list[str]) -> list[Any]:
        return list(self._model.encode(texts, batch_size=self._batch_size))


class OnnxRuntime:
    """With its optimiser for transformers, which fuses attention. It pools by the mean."""

    def __init__(self, folder: Path, batch_size: int):
        import onnxruntime
        from onnxruntime.transformers.optimizer import optimize_model
        from tokenizers import Tokenizer

        self._batch_size = batch_size
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(256)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        with tempfile.TemporaryDirectory() as own:
            _export(folder, path := f"{own}/model.onnx")
            optimised = optimize_model(path, "bert", opt_level=0)
        self.fused = optimised.get_fused_operator_statistics()
        self._session = onnxruntime.InferenceSession(optimised.model.SerializeToString(), options)

    def embed(self, texts: list[str]) -> list[Any]:
        ids = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        order, vectors = sorted(range(len(ids)), key=lambda n: len(ids[n])), {}
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            tokens, mask, types = np.zeros((3, len(batch), len(ids[batch[-1]])), np.int64)
            for row, n in enumerate(batch):
                tokens[row, : len(ids[n])], mask[row, : len(ids[n])] = ids[n], 1
            given = dict(zip(_INPUTS, (tokens, mask, types), strict=True))
            kinds = {each.name: each.type for each in self._session.get_inputs()}
            given = {k: v.astype(np.int32) if "32" in kinds[k] else v for k, v in given.items()}
            (hidden,) = self._session.run(None, given)
            for row, n in enumerate(batch):
                total = hidden[row, : len(ids[n])].sum(0)
                vectors[n] = total / np.linalg.norm(total)
        return [vectors[n] for n in range(len(ids))]


def _export(folder: Path, path: str) -> None:
    import torch
    from transformers import AutoModel

    class Body(torch.nn.Module):
        """The mask is built in the form that the optimiser knows."""

        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(folder, attn_implementation="eager")

        def forward(self, ids: Any, mask: Any, types: Any) -> Any:
            x = self.model.embeddings(input_ids=ids, token_type_ids=types)
            bias = (1.0 - mask[:, None, None, :].float()) * -10_000.0
            for layer in self.model.encoder.layer:
                own = layer.attention.self
                heads = own.num_attention_heads, own.attention_head_size
                q, k, v = (
                    part(x).view(*x.shape[:2], *heads).permute(0, 2, 1, 3)
                    for part in (own.query, own.key, own.value)
                )
                weights = (q @ k.transpose(-1, -2) / heads[1] ** 0.5 + bias).softmax(-1)
                mixed = (weights @ v).permute(0, 2, 1, 3).reshape(*x.shape[:2], own.all_head_size)
                x = layer.attention.output(mixed, x)
                x = layer.output(layer.intermediate(x), x)
            return x

    sample = tuple(torch.ones(2, 8, dtype=torch.int64) for _ in _INPUTS)
    axes = {name: {0: "texts", 1: "tokens"} for name in _INPUTS}
    torch.onnx.export(
        Body().eval(), sample, path, input_names=_INPUTS, dynamic_axes=axes, dynamo=False
    )
