"""Experts chosen by a table from the token's id, so that they are known before any layer runs."""

import numpy as np

from expertstream.compute.jit import F32x2, I32x2
from expertstream.errors import CheckpointError
from expertstream.kernels.linear import linear
from expertstream.kernels.top_k import Choice, choose, look_up_experts
from expertstream.models.blocks.feed_forward import Routed, Transform
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class RoutedByToken(Routed):
    """The router only weighs them."""

    def __init__(self, source: Source, layer: int, choice: Choice, shared: Transform) -> None:
        super().__init__(source, layer, choice, shared)
        weights, name = source.weights, f"blk.{layer}.ffn_gate_tid2eid.weight"
        shape = weights.tensor("token_embd.weight", None, source.width).shape[0], choice.top_k
        weights.require(name)
        weights.ignore(name)  # whole numbers are no type of weight, so it is read here
        self.table = table = weights.place(shape, np.int32)
        if weights.missing:
            return
        tensor = weights.checkpoint.tensor(name, shape)
        if tensor.type != "I32":
            raise CheckpointError(f"{source.name}: {name} is {tensor.type}, but must be I32.")

        def read(_: object) -> None:
            tensor.file.read_into(table.reshape(-1).view(np.uint8), tensor.offset)
            if table.min() < 0 or table.max() >= source.experts:
                raise CheckpointError(f"{source.name}: {name} names an expert that there is not.")

        weights.after_load(read)

    def route(self, p: Pass, x: F32x2) -> tuple[I32x2, F32x2]:
        ids = look_up_experts(p, self.table, p.batch.tokens)
        return choose(p, linear(p, x, self.router), self.choice, given=ids)

    def foresee(self, p: Pass) -> None:
        """Start reading a decoded token's experts."""
        if p.path.may_look_ahead(p.size):
            with p.scope():
                p.path.foresee(p, self.layer, look_up_experts(p, self.table, p.batch.tokens))
