"""What every back end implements. `reference.py` is the readable specification."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.runtime.resources import available_memory
from tokenloom_model.backends.activations import ACTIVATIONS, Activation
from tokenloom_model.backends.mel import MelBank, mel_decades
from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.backends.recurrent import StateSlot, StateSpec
from tokenloom_model.cache.layout import CacheLayout
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Penalties, SamplingParams

# Part of the fingerprint. Raise it with any change that can alter a bit of any answer.
NUMERICS_VERSION = 1

CPU = torch.device("cpu")


@dataclass(frozen=True)
class CacheShape:
    """Of one block."""

    layers: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # How many positions a query sees, its own included.
    group: int = 0  # Its columns of the block table are this one and every `groups`-th after it.
    groups: int = 1
    borrows: bool = False  # It has only queries: an earlier layer writes its keys and values.
    sinks: Tensor | None = None  # [heads]: a score that joins each softmax, and has no value.
    causal: bool = True  # If not, a query sees all its sequence, which the batch must hold whole.

    @property
    def own_kv_heads(self) -> int:
        return 0 if self.borrows else self.kv_heads


@dataclass(frozen=True)
class ExpertsSpec:
    used: int  # By each token: those with the best scores, and of equals the first.
    activation: Activation
    normalised: bool = True  # Whether the scores' softmax is over those rather than over all.
    scales: Tensor | None = None  # [experts], for their outputs


class Lora(NamedTuple):
    """What an adapter adds to some of a linear layer's outputs: scale * x @ down.T @ up.T."""

    first: int  # Of those outputs. In a gated layer they are all the gates, or all the values.
    down: Tensor  # [rank, inputs], of any float type, on the host
    up: Tensor  # [outputs, rank]
    scale: float


class Ragged(NamedTuple):
    starts: Tensor  # [sequences], where each one's blocks begin
    longest: int  # No sequence has more tokens.


@dataclass(frozen=True)
class FlatBatch:
    """The tokens of one step, sequence after sequence, with no padding. All int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], consecutive within a sequence
    starts: Tensor  # [sequences + 1], where each sequence's tokens begin
    block_table: Tensor  # [sequences, most blocks], in the order of the model's `CacheLayout`
    wanted: Tensor | None = None  # The tokens whose results are read, if not all are.
    rotary_rows: Tensor | None = None  # [tokens], of a table of positions, if not the positions
    # [segments, 2 + 3 * blocks of a state]: where each `Segment`'s rows begin and end, and then its
    # source, target and log, which are NO_BLOCK if it has none.
    segments: Tensor | None = None
    wanted_batch: "FlatBatch | None" = None  # The wanted tokens as a batch of their own.
    clips: "FlatBatch | None" = None  # The same tokens, on the blocks of the clips that they hear.
    slots: Tensor | None = None  # [tokens], with `clips`: each one's block * 16 + its place there
    ragged: "Ragged | None" = None  # Set: `block_table` is all the sequences' blocks end to end.
    adapters: Tensor | None = None  # [tokens]: each one's, as in `Row`, if the model has any
    wanted_adapters: Tensor | None = None  # [wanted tokens]

    @property
    def rotary_positions(self) -> Tensor:
        return self.positions if self.rotary_rows is None else self.rotary_rows


class StepLimits(NamedTuple):
    tokens: int
    sequences: int
    context: int


class KvCache(NamedTuple):
    blocks: Tensor
    layers: dict[Any, Any]  # What `prepare_attention` gave for each attention layer, and so on.
    beside: tuple[Tensor, ...] = ()  # More that is kept for each block, and copied with it.


class Pass(Protocol):
    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        """Returns [wanted tokens, width]."""

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        """With `best`, only each row's so many largest logits need be right, and still largest."""


class TextModel(Pass, Protocol):
    """What a runner needs of a model."""

    @property
    def layout(self) -> CacheLayout: ...

    @property
    def narrows_early(self) -> bool:
        """Whether `forward` has a use for a batch's `wanted_batch`."""

    @property
    def hears(self) -> bool:
        """Whether `forward` needs a batch's `clips` and `slots`."""

    @property
    def adapted(self) -> bool:
        """Whether `forward` needs a batch's `adapters`."""

    @property
    def predictor(self) -> Pass | None:
        """A few layers that guess the model's next tokens, on its cache."""

    def new_cache(self, blocks: int) -> KvCache: ...

    def redo(self, segments: Tensor, cache: KvCache) -> None:
        """Takes the recurrent layers' states through the tokens in their logs."""


Forward = Callable[[FlatBatch], Tensor]
LinearT = TypeVar("LinearT")
AttentionT = TypeVar("AttentionT")


class Ops(ABC, Generic[LinearT, AttentionT]):
    """A back end. Tensors are contiguous, on its device, and float32 unless they hold indices.

    The exceptions are results that are bound for a linear layer: those of a norm, of attention, and
    of a linear layer with an activation and no residual. They are in the back end's `dtype`.

    `LinearT` and `AttentionT` are a layer in whatever form the back end computes on; models hold
    them without looking inside.
    """

    name: str  # As ListModels reports it.
    family: str  # Back ends of one family give the same bits.
    exact: bool  # Whether a row's result is independent of the rest of the batch.
    device = CPU
    dtype = torch.float32  # Of the linear layers' inputs.
    speculates = False  # As `Runner`'s. It must be exact, or drafts would show in answers.
    keeps_16_bits = False  # Whether 16-bit weights take no more than that in float32.
    maps_exports = False  # Whether it has `restore_linear`.
    draft_bits = 0  # Of the layers' copies for `drafting`, if they have any.

    @property
    def precision(self) -> str:
        """As --precision names it: that of the linear layers' weights."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def cache_type(self) -> torch.dtype:
        return self.dtype

    @property
    def widens(self) -> bool:
        """Whether quantised matrices become floats."""
        return True

    def weight_bytes(self, values: int) -> int:
        """The size of a model of so many values, once its layers are made."""
        return values * self.dtype.itemsize

    @property
    def unrounded_bytes(self) -> int:
        """The memory that `round_layers` will claim."""
        return 0

    def available_memory(self) -> int:
        """The bytes that can still be claimed on the device."""
        return available_memory()

    def memory_for_cache(self, trial: Callable[[], object]) -> int:
        """`trial` runs a full step on a small cache, for a back end that must see what it takes."""
        return self.available_memory()

    @abstractmethod
    def new_runner(self, model: TextModel, blocks: int, limits: StepLimits) -> Runner: ...

    @abstractmethod
    def prepare_linear(
        self,
        parts: Sequence[Matrix],
        bias: Tensor | None = None,
        gated: bool = False,
        precise: bool = False,
    ) -> LinearT:
        """Stacks [outputs, inputs] matrices that are quantised, or of any float type and strides.

        The first half of a gated layer's outputs is activated and then scales the second half. A
        `precise` layer is never rounded to whole numbers.
        """

    @abstractmethod
    def prepare_experts(self, spec: ExpertsSpec, experts: Sequence[tuple[LinearT, LinearT]]) -> Any:
        """Takes each expert's gated layer and the one after it, and gives what `experts` takes."""

    @abstractmethod
    def prepare_loras(self, each: Sequence[Sequence[Lora]], gated: bool) -> Any:
        """Takes each adapter's changes to a layer, and gives what `adapted_linear` takes."""

    def prepare_table(self, table: LinearT) -> None:
        """Notes that a layer is only for `embed`."""

    def restore_linear(
        self, inputs: int, outputs: int, gated: bool, arrays: dict[str, Tensor]
    ) -> LinearT:
        """A layer on the arrays that an export of this precision holds. Copies nothing."""
        raise NotImplementedError

    def loading_draft_model(self) -> AbstractContextManager[None]:
        """Meanwhile layers are counted apart, and are not widened if there are kernels for them."""
        return nullcontext()

    def prepare_head(self, head: LinearT, screened: bool = True) -> None:
        """Readies a layer, which has no gate, for `head`. It is `screened` if told what is best."""

    def take_outputs(self, layer: LinearT, ids: Tensor) -> LinearT:
        """A layer of these outputs of one that `embed` takes."""
        return self.prepare_linear([self.embed(layer, ids)])

    def prepare_draft(self, room: float = math.inf) -> None:
        """Gives the layers so far copies in fewer bits, if worthwhile ones fit so many bytes."""

    def round_layers(self, sample: Iterator[object]) -> Iterator[None]:
        """Finishes the layers and copies that wait to see some inputs, a little at each turn.

        Each turn of `sample` takes some tokens further through the model. Between turns, the
        layers that do not wait may be used.
        """
        return iter(())

    def check_layers(self, attention: Sequence[AttentionSpec], states: Sequence[StateSpec]) -> None:
        """Tries the kernels for these layers, and for the linear ones so far, if it doubts them.

        It raises FatalError if they are wrong, and may stop being `exact`.
        """

    def drafting(self) -> AbstractContextManager[None]:
        """Meanwhile the linear layers are their copies, if there are `draft_bits`."""
        return nullcontext()

    def compile(self, forward: Forward) -> Forward:
        """Takes a function that computes through this back end alone, and may give a faster one.

        Its batches must say what is `wanted`, and a result is valid until the next call. Call it
        always inside `drafting`, or never.
        """
        return forward

    def block_bytes(self, shape: CacheShape) -> int:
        """The memory that one cache block takes."""
        return self.new_cache(shape, 1).nbytes

    @abstractmethod
    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        """Returns [blocks, layers, ...], in memory that is claimed only as blocks are written."""

    @abstractmethod
    def prepare_attention(self, spec: AttentionSpec, cache: Tensor, layer: int) -> AttentionT:
        """Binds an attention layer to its part of the cache. See `layer_of`."""

    def layer_of(self, spec: AttentionSpec, cache: Tensor, layer: int) -> Tensor:
        """[blocks, ...]: that layer of each block, were all its layers of this one's shape."""
        shape = self.new_cache(CacheShape(1, spec.kv_heads, spec.head_dim), 0).shape[2:]
        size = math.prod(shape)
        return torch.unflatten(cache.flatten(1)[:, layer * size : (layer + 1) * size], 1, shape)

    def prepare_state(self, spec: StateSpec, slot: StateSlot) -> Any:
        """Binds a recurrent layer to its units, for `delta_net` or `delay`."""
        return spec, slot

    @abstractmethod
    def embed(self, table: LinearT, ids: Tensor) -> Tensor:
        """Returns the weight's rows `ids`, so that a tied head and embedding are one copy."""

    def add_rows(self, x: Tensor, table: Tensor, ids: Tensor) -> None:
        """Adds the table's rows `ids` to those of x, in place."""
        x += table.index_select(0, ids)

    def add(self, x: Tensor, y: Tensor) -> None:
        """In place."""
        x += y

    def scale(self, x: Tensor, factor: float) -> None:
        """In place."""
        x *= factor

    def multiply(self, x: Tensor, y: Tensor, activation: Activation = Activation.IDENTITY) -> None:
        """In place, by the activation of `y`, which has as many columns or one."""
        x *= ACTIVATIONS[activation](y.float())

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """In place."""
        x.div_(cap).tanh_().mul_(cap)

    def take_parts(self, x: Tensor, parts: Tensor, size: int) -> Tensor:
        """Cuts each row into parts of `size` columns, and joins these of them."""
        return torch.unflatten(x, 1, (-1, size)).index_select(1, parts).flatten(1)

    def join(self, *parts: Tensor) -> Tensor:
        """Side by side."""
        return torch.cat(parts, 1)

    def take_rows(self, x: Tensor, ids: Tensor) -> Tensor:
        return x.index_select(0, ids)

    def mel_decades(self, signal: Tensor, bank: MelBank) -> Tensor:
        """Takes int16 samples, and returns [frames, mels]. Every back end gives the same bits."""
        return mel_decades(signal, bank)

    def head(self, x: Tensor, layer: LinearT, best: Sequence[int] | None = None) -> Tensor:
        """`linear`, of which only each row's `best` highest outputs need be right.

        Any that tie with the last of those are right too, and the others are lower.
        """
        return self.linear(x, layer)

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        layer: LinearT,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns activation(x @ weight.T + bias) + residual."""

    @abstractmethod
    def adapted_linear(
        self,
        x: Tensor,
        layer: LinearT,
        loras: Any,
        adapters: Tensor,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`linear`, with each row's adapter added before the activation.

        `adapters` is [rows] and counts from 1. A row with 0 has the bits that `linear` gives.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, scores: Tensor, layer: Any, residual: Tensor | None = None
    ) -> Tensor:
        """Sends each token through its experts, and adds up their outputs by their weights.

        `scores` is [tokens, experts]. The best expert is added first, and the residual last.
        """

    @abstractmethod
    def delta_net(
        self, qkv: Tensor | None, gates: Tensor | None, layer: Any, segments: Tensor
    ) -> Tensor:
        """The gated delta rule, token by token: see `DeltaSpec`. Returns [tokens, values].

        `qkv` is [tokens, channels]. `gates` is [tokens, 2 * value_heads]: for the updates'
        strengths, and then for the time steps. With neither, the segments' logs are the inputs,
        and the result is empty.
        """

    @abstractmethod
    def delay(self, x: Tensor | None, layer: Any, segments: Tensor) -> Tensor:
        """For each token, the row of the token before it, or zeros. With no x, as `delta_net`."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def head_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        """RMS-normalises in place the leading heads of `qkv`, one per row of `weights`."""

    @abstractmethod
    def rotary(
        self, qkv: Tensor, heads: int, head_dim: int, rows: Tensor, table: Tensor, gap: int = 0
    ) -> None:
        """Rotates in place the leading `heads` heads, each token's by its row of `table`.

        A row is cosines, then sines. If it is shorter than a head, the head's end is left alone.
        The two values of a pair lie `gap` apart, or else half the length of a row.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, layer: AttentionT, batch: FlatBatch) -> Tensor:
        """Writes the whole batch's keys and values to the cache, and then attends causally.

        `qkv` is [tokens, (heads + 2 * own_kv_heads) * head_dim]; the result has `heads` heads.
        Blocks that lie before the window of a sequence's first token may be `NO_BLOCK`.
        """

    @abstractmethod
    def write_cache(self, kv: Tensor, layer: AttentionT, batch: FlatBatch) -> None:
        """The first half of `attention`. `kv` is [tokens, 2 * kv_heads * head_dim]."""

    @abstractmethod
    def full_attention(
        self, queries: Tensor, layer: AttentionT, batch: FlatBatch, length: int
    ) -> Tensor:
        """Every query attends to the first `length` cached positions of its sequence's blocks.

        `queries` is [tokens, heads * head_dim]. The layer has no window, and of the batch only
        `starts` and `block_table` are read.
        """

    @abstractmethod
    def attention_weights(
        self, queries: Tensor, layer: AttentionT, head: int, blocks: Tensor, length: int
    ) -> Tensor:
        """[tokens, length]: one head's softmax in `full_attention`, for one sequence's `blocks`.

        `queries` is [tokens, head_dim].
        """

    def add_standardised(self, total: Tensor, weights: Tensor, median_width: int) -> None:
        """Adds in place the leading columns of `weights`, which are from 0 to 1.

        Each column is first given a mean of 0 and a deviation of 1, or zeros if it has none. Then
        each row goes through a median filter, mirrored at its ends, if it is long enough for that.
        """
        columns, half = total.shape[1], median_width // 2
        deviation, mean = torch.std_mean(own := weights[:, :columns].double(), 0, correction=0)
        scores = ((own - mean) / deviation).nan_to_num(0, 0, 0).float()
        if columns > half:
            mirrored = functional.pad(scores, (half, half), mode="reflect")
            scores = mirrored.unfold(1, median_width, 1).median(2).values
        total += scores

    @abstractmethod
    def penalise(
        self, scores: Tensor, penalties: Sequence[Penalties | None], positions: Sequence[int]
    ) -> None:
        """In place. A row's tokens before its position count."""

    @abstractmethod
    def mask(self, scores: Tensor, masks: Sequence[bytes | None]) -> None:
        """Lowers in place, to minus infinity, each token whose bit is unset in its row's mask.

        Token t has bit t % 8 of byte t // 8. A mask is whole 32-bit words, enough for the row.
        """

    @abstractmethod
    def log_softmax(self, logits: Tensor) -> Tensor:
        """A row whose largest logit is NaN or infinite comes out as NaNs."""

    @abstractmethod
    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k best ids and their values, best first and the lowest id of equals.

        A NaN counts as minus infinity, and k is cut to the row's length.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
        """Each row's token, or -1 where its largest logit is NaN or infinite."""
