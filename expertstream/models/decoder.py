"""The frame that every architecture shares: embed, layers over a residual stream, logits."""

from collections.abc import Sequence

from expertstream.compute.jit import F32x2, I32x2
from expertstream.kernels.gates import soft_cap
from expertstream.kernels.linear import linear
from expertstream.kernels.rowwise import add, note_non_finite, scale
from expertstream.models.blocks.embedding import Embedding
from expertstream.models.blocks.feed_forward import Block, Routed
from expertstream.models.blocks.norm import Norm
from expertstream.models.blocks.rotary import Rotary
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class Layer:
    """Two halves, each of which normalises the stream and adds to it in place."""

    def __init__(
        self,
        source: Source,
        number: int,
        mixer: Block,
        feed_forward: Block,
        *,
        residual_scale: float = 1.0,
        second_norm: str = "ffn_norm",
    ) -> None:
        self.mixer, self.feed_forward, self.residual_scale = mixer, feed_forward, residual_scale
        self.first_norm = Norm(source, f"blk.{number}.attn_norm")
        self.second_norm = Norm(source, f"blk.{number}.{second_norm}")

    def mix(self, p: Pass, x: F32x2) -> None:
        """The half in which tokens see each other."""
        add(p, x, self.mixer(p, self.first_norm(p, x)), self.residual_scale)

    def transform(self, p: Pass, x: F32x2) -> None:
        """The half that treats each token by itself."""
        add(p, x, self.feed_forward(p, self.second_norm(p, x)), self.residual_scale)

    def guess(self, p: Pass, x: F32x2) -> I32x2 | None:
        """The experts that `transform` would choose, were the stream to reach it as it is."""
        if isinstance(self.feed_forward, Routed):
            return self.feed_forward.route(p, self.second_norm(p, x))[0]
        return None


class Decoder:
    def __init__(
        self,
        source: Source,
        layers: Sequence[Layer],
        rotaries: Sequence[Rotary],
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        may_tie: bool = True,
        final_norm: Block | None = None,
    ) -> None:
        """With `may_tie`, a file that has no output matrix uses its embedding as one."""
        self.source, self.layers, self.rotaries = source, layers, rotaries
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self.logit_cap = logit_cap
        weights = source.weights
        table = weights.tensor("token_embd.weight", None, source.width)
        self.vocabulary_size = table.shape[0]
        tied = not weights.has("output.weight")
        if tied and not source.settings.flag("tie_word_embeddings", may_tie):
            weights.require("output.weight")
        self.head = weights.matrix("token_embd" if tied else "output", *table.shape)
        self.embedding = Embedding(table, self.head.packed if tied else None)
        self.final_norm = final_norm or Norm(source, "output_norm")
        self.trained_context = source.settings.count("context_length", most=2**31)

    def embed(self, p: Pass) -> F32x2:
        x = self.embedding(p, p.ids)
        scale(p, x, self.embedding_scale)
        return x

    def logits(self, p: Pass, x: F32x2) -> F32x2:
        logits = linear(p, self.final_norm(p, x), self.head)
        scale(p, logits, self.logit_scale)
        if self.logit_cap:
            soft_cap(p, logits, self.logit_cap)
        return logits

    def record(self, p: Pass) -> Pass:
        x = self.embed(p)
        for rotary in self.rotaries:
            rotary.prepare(p)
        for number, layer in enumerate(self.layers):
            with p.scope():
                layer.mix(p, x)
            if layer is self.layers[-1]:
                x = x[-1:]  # nothing after this looks at the other tokens
            elif p.looks_ahead:
                with p.scope():
                    if (guess := self.layers[number + 1].guess(p, x)) is not None:
                        p.path.expect(p, number + 1, guess)
            with p.scope():
                layer.transform(p, x)
            note_non_finite(p, x, number, p.first_non_finite)
        logits = self.logits(p, x)
        note_non_finite(p, logits, len(self.layers), p.first_non_finite)
        p.logits = logits[0]
        p.seal()
        return p
