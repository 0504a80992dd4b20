"""The parameters that the APIs share, and the GenerateRequest that they make."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.sampling import is_only_scored
from tokenloom_gateway.http import fields
from tokenloom_gateway.http.errors import bad_value
from tokenloom_gateway.http.fields import NO, YES, Body, Count, Text, TextOr, Uint32

# The fields of GenerateRequest that have another name here.
NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_sequences": "n",
    "json_schema": "response_format",
}
_NOT_COPIED = ("json_schema", "stop", "text", "logprobs")  # Parameters of another shape.
ANY_OBJECT = {"type": "object"}
_Stops = Annotated[list[Text], fields.at_most(limits.MAX_STOPS)]
_StopIds = Annotated[list[Uint32], fields.at_most(limits.MAX_STOP_TOKENS), fields.WHOLE]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class Schema(Body):
    value: Any = Field(default=ANY_OBJECT, alias="schema")
    name: Text = ""
    description: Text = ""
    strict: bool = True  # The schema holds either way.


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]


class _SchemaFormat(_Format):
    json_schema: Schema = Schema()


class Sampling(Body):
    """What every API takes. Those that one lacks have vLLM's names. Admission checks the ranges.

    A parameter here or in a subclass sets the field of GenerateRequest that has its name, or its
    name in NAMES.
    """

    model: Text = ""
    temperature: float | None = None
    top_k: Annotated[Count, BeforeValidator(lambda k: 0 if k == -1 else k)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: fields.Integer | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    truncate_prompt_tokens: Count | None = None
    cache_salt: Text = ""
    stream: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _by_token_id(cls, biases: Any) -> Any:
        if not isinstance(biases, dict):
            return biases
        limits.at_most("logit_bias", len(biases), "tokens", limits.MAX_BIASES)
        for key, bias in biases.items():
            if not (key.isascii() and key.isdigit() and len(key) <= 10 and int(key) < 2**32):
                raise ValueError(f"has the key {fields.shown(key)}, which is not a token id")
            if type(bias) not in (int, float):
                raise ValueError(f"has the bias {fields.shown(bias)}; it must be a number")
        return {int(key): bias for key, bias in biases.items()}

    def settings(self) -> GenerateRequest:
        """A request with no prompt yet."""
        values = {field: getattr(self, name) for field, name in _copied(type(self)).items()}
        values["seed"] = self.seed and self.seed % 2**64  # OpenAI's may be negative.
        if self.top_p == 0:  # Only the likeliest token is left.
            values |= {"top_p": 1, "temperature": 0}
        return GenerateRequest(**values, model_defaults=True)


@cache
def _copied(kind: type[Sampling]) -> dict[str, str]:
    return {
        field: name
        for field in GenerateRequest.DESCRIPTOR.fields_by_name
        if (name := NAMES.get(field, field)) in kind.model_fields and field not in _NOT_COPIED
    }


class Parameters(Sampling):
    """Of completions and chat completions."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    n: Count | None = None
    num_beams: Count | None = None
    length_penalty: float | None = None
    early_stopping: bool | None = None
    no_repeat_ngram_size: Count | None = None
    stop: TextOr[_Stops] = ""
    stop_token_ids: _StopIds | None = None
    ignore_eos: bool = False
    regex: Text | None = None
    response_format: Annotated[
        Annotated[_SchemaFormat, YES] | Annotated[_Format, NO], fields.has("type", "json_schema")
    ] = _Format(type="text")
    stream_options: StreamOptions = StreamOptions()
    user: Text = ""

    @property
    def streaming(self) -> StreamOptions | None:
        return self.stream_options if self.stream else None

    def settings(self) -> GenerateRequest:
        request = super().settings()
        request.stop.extend(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        if (wanted := self.response_format).type != "text":
            if self.regex is not None:
                raise bad_value("regex", "cannot go with response_format; remove one")
            schema = wanted.json_schema.value if isinstance(wanted, _SchemaFormat) else ANY_OBJECT
            path = "response_format.json_schema.schema"
            request.json_schema = fields.checked_json(path, schema, limits.MAX_SCHEMA_BYTES)
        return request


def avoid_equal_samples(request: GenerateRequest) -> None:
    """Of samples that would all be the same, only one is asked for."""
    greedy = request.HasField("temperature") and request.temperature == 0
    certain = greedy or request.top_k == 1 or request.min_p == 1 or is_only_scored(request)
    if certain and request.num_beams <= 1 and 1 < request.num_sequences <= limits.MAX_SEQUENCES:
        request.num_sequences = 1
