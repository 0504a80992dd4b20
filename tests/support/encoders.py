"""Models that embed and rerank: real ones, and tiny ones saved by sentence-transformers."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests.support import tiny

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LENGTH = 48
PROMPTS = {"query": "ask : ", "document": "text : "}
_TEMPLATE = "{% for m in messages %}<s>{{ m.role }} : {{ m.content }}</s>{% endfor %} so :"


def _save_body(folder, model_type, kind):
    sizes = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 2, "num_labels": 1}
    sizes |= {"intermediate_size": 90, "vocab_size": tiny.VOCAB_SIZE, "pad_token_id": 0}
    sizes |= {"max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16} if model_type == "qwen3" else {}
    sizes |= {"type_vocab_size": 1} if model_type == "xlm-roberta" else {}
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)

    tokenizer, second = tiny.byte_level_tokenizer(), ":1" if model_type == "bert" else ""
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", f"<s> $A </s> $B{second} </s>{second}", [("<s>", 1), ("</s>", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<unk>",
        model_max_length=LENGTH,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * bool(second)],
        chat_template=_TEMPLATE if kind is transformers.AutoModelForCausalLM else None,
    ).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, model_type="bert", mode="mean", normalised=True):
    """Returns the sentence-transformers model, which is the specification."""
    body = modules.Transformer(_save_body(folder, model_type, transformers.AutoModel))
    parts = [body, modules.Pooling(72, mode), *[modules.Normalize()] * normalised]
    model = SentenceTransformer(modules=parts, prompts=PROMPTS, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def save_reranker(folder, model_type="bert"):
    """A classifier, as transformers saves it."""
    kind = transformers.AutoModelForSequenceClassification
    return CrossEncoder(_save_body(folder, model_type, kind), device="cpu", local_files_only=True)


def save_asking_reranker(folder):
    """As Qwen3-Reranker: the score is how much likelier one token is than another."""
    from sentence_transformers.cross_encoder.modules import LogitScore

    body = _save_body(folder, "qwen3", transformers.AutoModelForCausalLM)
    parts = [modules.Transformer(body, transformer_task="text-generation"), LogitScore(30, 31)]
    model = CrossEncoder(modules=parts, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model
