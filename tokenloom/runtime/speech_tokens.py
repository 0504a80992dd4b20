"""Reads Whisper's control tokens from a checkpoint's generation_config.json."""

from collections.abc import Mapping
from typing import Any

from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom.runtime.errors import FatalError


def parse_speech_tokens(settings: Mapping[str, Any], vocab_size: int) -> SpeechTokens:
    def refusal(name: str, wanted: str) -> FatalError:
        return FatalError(
            f"generation_config.json: {name} is {settings.get(name)!r:.80}, but Whisper needs "
            f"{wanted}; copy the file from the checkpoint that this one was trained from"
        )

    def are_ids(*values: object) -> bool:
        return all(type(value) is int and 0 <= value < vocab_size for value in values)

    def token(name: str, default: int | None = None) -> int:
        value = default if settings.get(name) is None else settings[name]
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not (isinstance(value, int) and are_ids(value)):
            raise refusal(name, "a token id")
        return value

    def token_set(name: str) -> frozenset[int]:
        values = settings.get(name) or []
        if not (isinstance(values, list) and are_ids(*values)):
            raise refusal(name, "a list of token ids")
        return frozenset(values)

    def named(name: str) -> dict[str, int]:
        if settings.get("is_multilingual") is False:
            return {}
        ids = settings.get(name)
        if not (ids and isinstance(ids, dict) and are_ids(*ids.values())):
            raise refusal(name, "token ids by name")
        return {key.strip("<|>"): ids[key] for key in sorted(ids)}

    no_timestamps = token("no_timestamps_token_id")
    if not are_ids(no_timestamps - 2, no_timestamps + 1):
        raise refusal("no_timestamps_token_id", "the id before the timestamps")
    initial = settings.get("max_initial_timestamp_index")
    if initial is not None and not are_ids(initial):
        raise refusal("max_initial_timestamp_index", "a count of timestamps")
    return SpeechTokens(
        start=token("decoder_start_token_id"),
        previous=token("prev_sot_token_id", no_timestamps - 2),
        no_timestamps=no_timestamps,
        end=token("eos_token_id"),
        languages=named("lang_to_id"),
        tasks=named("task_to_id"),
        suppressed=token_set("suppress_tokens"),
        suppressed_first=token_set("begin_suppress_tokens"),
        max_initial_timestamp=initial,
    )
