"""From a request's prompt to the token ids that the model gets."""

from tokenloom.runtime.errors import invalid
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_gateway import validation
from tokenloom_gateway.text.directory import ModelTokenizer


def start_token(field: str, tokenizer: ModelTokenizer) -> int:
    if tokenizer.start_token is None:
        raise invalid(f"{field} is empty, and this model has no start token to begin from")
    return tokenizer.start_token


async def prompt_ids(request: GenerateRequest, tokenizer: ModelTokenizer) -> tuple[list[int], int]:
    """Returns the prompt and the most tokens to generate, which together fit the context."""
    keep = request.truncate_prompt_tokens or None
    # Ids past the context are never of use: a prompt that needs them is refused by its length.
    most = min(keep or tokenizer.context_length, tokenizer.context_length)
    if request.HasField("token_ids"):
        validation.check_ids("token_ids", request.token_ids.ids, tokenizer.vocab_size)
        ids, length = request.token_ids.ids[-most:], len(request.token_ids.ids)
    else:
        item = EncodeItem(literal_special_tokens=request.literal_special_tokens, keep_last=most)
        if request.HasField("chat"):
            item.chat.CopyFrom(request.chat)
        else:
            item.text = request.text
        encoded = await tokenizer.encoder.encode(item)
        validation.check_ids("the prompt", encoded.ids, tokenizer.vocab_size)
        ids, length = encoded.ids, encoded.full_length
    if not ids:
        ids, length = [start_token("text", tokenizer)], 1
    length = min(length, keep or length)
    return ids, validation.new_token_budget(request, length, tokenizer.context_length)
