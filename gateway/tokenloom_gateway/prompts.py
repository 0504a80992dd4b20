"""From a request's prompt to the token ids that the model gets."""

from dataclasses import dataclass

from tokenloom.runtime.errors import invalid
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.tokenizer_pb2 import ChatReport, EncodeItem
from tokenloom_gateway import fingerprints, validation
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.text.directory import ModelTokenizer


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_new_tokens: int  # With the ids, it fits the context.
    chat: ChatReport | None = None


def start_token(field: str, tokenizer: ModelTokenizer) -> int:
    if tokenizer.start_token is None:
        raise invalid(f"{field} is empty, and this model has no start token to begin from")
    return tokenizer.start_token


async def make_prompt(
    request: GenerateRequest, tokenizer: ModelTokenizer, caller: Caller, time: str
) -> Prompt:
    """`time` is what a chat template's clock reads. Empty: now."""
    keep, context = request.truncate_prompt_tokens or None, tokenizer.context_length
    if request.HasField("token_ids"):
        given = request.token_ids.ids
        validation.check_ids("token_ids", given, tokenizer.vocab_size)
        length = min(len(given), keep or len(given))
        budget = validation.new_token_budget(request, length, context)
        return Prompt(given[-length:], budget)
    item = EncodeItem(keep_last=keep, limit=context)
    if request.HasField("chat"):
        item.chat.CopyFrom(request.chat)
        item.time = time or fingerprints.now()
    else:
        item.text, item.literal_special_tokens = request.text, request.literal_special_tokens
    encoded = await tokenizer.encoder.encode(item, caller)
    if encoded.full_length and not len(encoded.ids):
        raise validation.no_room(request, encoded.described_length, context)
    validation.check_ids("the prompt", encoded.ids, tokenizer.vocab_size)
    ids = encoded.ids.tolist() or [start_token("text", tokenizer)]
    return Prompt(ids, validation.new_token_budget(request, len(ids), context), encoded.chat)
