"""Text to token ids and back, for callers that generate nothing."""

from itertools import chain

from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_gateway.admission import limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.slices import all_in_slices, copy_ids, in_thread
from tokenloom_gateway.dispatch.catalog import Catalog

_HELD_A_BYTE = 12  # A byte of a request may be a token, which the answer holds again.


async def tokenize(
    request: pb.TokenizeRequest, catalog: Catalog, caller: Caller, start_token: bool = True
) -> pb.TokenizeResponse:
    """Without `start_token`, a text gets none of the tokens that its tokenizer would add."""
    limits.check_texts("texts", request.texts)
    limits.check_items("chats", request.chats)
    total = sum(chat.ByteSize() for chat in request.chats)
    limits.at_most("chats", total, "bytes in all", limits.MAX_CALL_TEXT_BYTES)
    names = map("chats[{}]".format, range(len(request.chats)))
    await all_in_slices(map(validation.check_chat, names, request.chats), caller)
    encoder = (await catalog.route_to_any(request.model)).tokenizer.encoder
    literal = request.literal_special_tokens
    items = [
        EncodeItem(text=text, literal_special_tokens=literal, continues=not start_token)
        for text in request.texts
    ]
    items += (EncodeItem(chat=chat) for chat in request.chats)
    with caller.holding(1), caller.keeping(request.ByteSize() * _HELD_A_BYTE):
        rows, response = await encoder.encode_all(items, caller), pb.TokenizeResponse()
        steps = (copy_ids(row.ids, response.token_ids.add().ids) for row in rows)
        await all_in_slices(chain.from_iterable(steps), caller)
    return response


async def detokenize(
    request: pb.DetokenizeRequest, catalog: Catalog, caller: Caller
) -> pb.DetokenizeResponse:
    limits.check_items("token_ids", request.token_ids)
    total = sum(len(row.ids) for row in request.token_ids)
    limits.at_most("token_ids", total, "ids in all", limits.MAX_CALL_TOKENS)
    tokenizer = (await catalog.route_to_any(request.model)).tokenizer

    def decode() -> list[str]:
        for index, row in enumerate(request.token_ids):
            validation.check_ids(f"token_ids[{index}]", row.ids, tokenizer.vocab_size)
        rows, vocabulary = [row.ids[:] for row in request.token_ids], tokenizer.vocabulary
        size = sum(map(vocabulary.spelt_length, rows))
        limits.at_most("token_ids", size, "characters", limits.MAX_DECODED_CHARACTERS)
        return vocabulary.decode_all(rows)

    with caller.holding(1), caller.keeping(request.ByteSize() * _HELD_A_BYTE):
        return pb.DetokenizeResponse(texts=await in_thread(decode, caller))
