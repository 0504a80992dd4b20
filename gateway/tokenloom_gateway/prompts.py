"""From a request's prompt to the token ids that the model gets."""

from tokenloom.runtime.errors import invalid
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_gateway import validation
from tokenloom_gateway.text.directory import ModelTokenizer


async def prompt_ids(request: GenerateRequest, tokenizer: ModelTokenizer) -> tuple[list[int], int]:
    """Returns the prompt and the most tokens to generate, which together fit the context."""
    keep = request.truncate_prompt_tokens or None
    # Ids past the context are never of use: a prompt that needs them is refused by its length.
    most = min(keep or tokenizer.context_length, tokenizer.context_length)
    if request.HasField("token_ids"):
        validation.check_ids("token_ids", request.token_ids.ids, tokenizer.vocab_size)
        ids, length = request.token_ids.ids[-most:], len(request.token_ids.ids)
    else:
        literal = request.literal_special_tokens
        item = EncodeItem(text=request.text, literal_special_tokens=literal, keep_last=most)
        encoded = await tokenizer.encoder.encode(item)
        validation.check_ids("text", encoded.ids, tokenizer.vocab_size)
        ids, length = encoded.ids, encoded.full_length
    if not ids:
        if tokenizer.start_token is None:
            raise invalid("text is empty, and this model has no start token to begin from")
        ids, length = [tokenizer.start_token], 1
    length = min(length, keep or length)
    return ids, validation.new_token_budget(request, length, tokenizer.context_length)
