"""GGUF files from llama.cpp's own converter, and copies of them with other metadata."""

import json
import subprocess
import sys

import gguf

from scripts.make_gguf import LLAMA_CPP, Conversion, convert
from tests.support import tiny

TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}"
_SENTENCEPIECE = """
import json, sys, sentencepiece
corpus, texts, options = json.load(sys.stdin)
with open(sys.argv[1], "wb") as file:
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=file, model_type="bpe", byte_fallback=True,
        normalization_rule_name="identity", remove_extra_whitespaces=False, minloglevel=2,
        hard_vocab_limit=False, **options,
    )
print(json.dumps(sentencepiece.SentencePieceProcessor(sys.argv[1]).encode(texts)))
"""


def train_sentencepiece(folder, texts=("",), corpus=tiny.CORPUS, **options):
    """Writes tokenizer.model, and returns the ids that SentencePiece itself gives the texts."""
    job = json.dumps([corpus, texts, {"vocab_size": tiny.VOCAB_SIZE} | options])
    command = [sys.executable, "-c", _SENTENCEPIECE, folder / "tokenizer.model"]
    return json.loads(subprocess.check_output(command, input=job, text=True, cwd=LLAMA_CPP))


def save_checkpoint(folder, model_type="llama", **options):
    """A tiny model with the files that the converter needs of its family."""
    tokenizer = None
    if model_type.startswith("gemma4"):  # The converter cuts its embedding to the tokenizer's size.
        tokenizer = tiny.sentencepiece_tokenizer()
        tokenizer.add_tokens([f"<{n}>" for n in range(tokenizer.get_vocab_size(), tiny.VOCAB_SIZE)])
    model = tiny.save_model(folder, model_type, tokenizer, **options)
    if model_type.startswith("qwen3_5"):
        tiny.add_predictor(folder, model)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type in ("gemma3_text", "mistral", "mixtral", "phi3"):
        train_sentencepiece(folder)
    return model


def conversion(folder, type="F32", *flags, name="model"):
    return Conversion(folder, folder / f"{name}.gguf", type, flags, pre_tokenizer="gpt-2")


class Sample:
    """One tiny Llama, whole and in three parts. Its rows are whole blocks of every type."""

    def __init__(self, folder):
        self.folder = folder
        sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
        save_checkpoint(folder, noise=0.05, **sizes)
        convert([conversion(folder), conversion(folder, "F32", "--split-max-tensors=8", name="a")])
        self.whole = folder / "model.gguf"
        self.parts = [folder / f"a-0000{n}-of-00003.gguf" for n in (1, 2, 3)]


def rewritten(source, target, values=(), without=(), tensors=()):
    """A copy with `values` set, the keys or tensors in `without` left out, and `tensors` added."""
    reader, values = gguf.GGUFReader(source), dict(values)
    key = "general.architecture"
    writer = gguf.GGUFWriter(target, values.pop(key, reader.fields[key].contents()))
    for name, field in reader.fields.items():
        if not (name.startswith("GGUF.") or name in (key, *values, *without)):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in values.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in without:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, array, kind in tensors:
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
