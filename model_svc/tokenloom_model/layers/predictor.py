"""Multi-token prediction: a block that guesses a model's next token from its last hidden vector."""

from torch import Tensor

from tokenloom_model.backends.ops import FlatBatch, KvCache
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.linear import Linear, Vocabulary
from tokenloom_model.layers.norm import RmsNorm
from tokenloom_model.layers.recurrent import Delay
from tokenloom_model.weights.base import Scope


class Predictor:
    """At each position it takes that token and the hidden vector of the one before. Its keys then
    depend on no later token, so they lie in the model's own blocks and share their prefix cache.
    """

    def __init__(self, at: Scope, width: int, eps: float, block: Block, vocabulary: Vocabulary):
        assert isinstance(block.attention, SelfAttention)
        self.attention, self.delay = block.attention, Delay(at.ops, width)
        self._ops, self._block, self._vocabulary = at.ops, block, vocabulary
        self._token_norm, self._hidden_norm, self._final_norm = (
            RmsNorm(at / name, width, eps, offset=1)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self._merge = Linear(at / "fc", 2 * width, width)

    def follow(self, hidden: Tensor, batch: FlatBatch, cache: KvCache) -> None:
        """Keeps up with the model, which has made `hidden` of the batch."""
        x = self._inputs(self._vocabulary.embed(batch.token_ids), hidden, batch, cache)
        self.attention.write(self._block.attention_norm(x), batch, cache)

    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        """Takes one token of each sequence. Its own result stands in for the model's next time."""
        tokens = self._vocabulary.embed(batch.token_ids)
        x = self._inputs(tokens, tokens, batch, cache)  # What the delay is given is replaced below.
        hidden = self._final_norm(self._block.finish(x, self._block.attend(x, batch, cache)))
        self.delay(hidden, batch, cache)
        return hidden if batch.wanted is None else self._ops.take_rows(hidden, batch.wanted)

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        return self._vocabulary.logits(hidden, best)

    def _inputs(self, tokens: Tensor, hidden: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        before = self._hidden_norm(self.delay(hidden, batch, cache))
        return self._merge(self._ops.join(self._token_norm(tokens), before))
