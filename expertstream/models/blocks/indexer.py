"""A small attention of its own, which tells each token what blocks of positions to attend to."""

from expertstream.compute.jit import F32x2
from expertstream.kernels.attention import write_kv
from expertstream.kernels.block_index import Picks, block_means, pick_blocks
from expertstream.kernels.linear import linears
from expertstream.kernels.rope import rope_table, rotate
from expertstream.models.blocks.norm import Norm
from expertstream.models.blocks.rotary import Rotary
from expertstream.models.forward import Pass
from expertstream.models.source import Source


class Indexer:
    """A block's key is the mean of its tokens' keys. It is cached at the block's last position."""

    def __init__(self, source: Source, layer: int, rotary: Rotary, block_size: int) -> None:
        settings, weights, name = source.settings, source.weights, f"blk.{layer}.indexer"
        self.heads = settings.count("attention.indexer.head_count", most=1024)
        least = 2 * len(rotary.frequencies)
        size = settings.count("attention.indexer.key_length", least=least, most=4096)
        budget = settings.count("attention.indexer.top_k", most=1 << 20)  # in positions
        if budget % block_size:
            raise settings.refuse("attention.indexer.top_k", f"a multiple of {block_size}")
        self.rotary, self.block_size, self.blocks = rotary, block_size, budget // block_size
        self.q = weights.matrix(f"{name}.q_proj", self.heads * size, source.width)
        self.k = weights.matrix(f"{name}.k_proj", size, source.width)
        self.q_norm = Norm(source, f"{name}.q_norm", size)
        self.k_norm = Norm(source, f"{name}.k_norm", size)
        self.keys = source.cache.entries(1, size)
        self.unfinished = source.cache.state(size)  # the sum of the last block's keys so far

    def __call__(self, p: Pass, x: F32x2) -> Picks:
        rope, keys, positions = self.rotary, p.cached(self.keys), p.batch.positions
        q, k = linears(p, x, self.q, self.k)
        q = self.q_norm(p, q)
        rope(p, q, self.heads)
        total = p.carried(self.unfinished)
        p.recur(lambda k: block_means(p, k, positions, self.block_size, total), k)
        k = self.k_norm(p, k)
        # A block's key turns by the position of its first token.
        table = rope_table(p, positions, rope.frequencies, rope.magnitude, self.block_size - 1)
        rotate(p, k, 1, table, rope.side_by_side)
        write_kv(p, k, keys)
        return pick_blocks(p, q, self.heads, keys, self.block_size, self.blocks)
