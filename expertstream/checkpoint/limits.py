"""What a header may claim. Each limit is checked before the work or memory that it bounds."""

from expertstream.errors import CheckpointError

HEADER_BYTES = 64 << 20  # one GGUF header
CONFIG_BYTES = 4 << 20
INDEX_BYTES = 32 << 20
WIDE_JSON_BYTES = 8 << 20  # if not ASCII: one wide character makes the text four times the size
SAFETENSORS_HEADER_BYTES = 16 << 20
GGUF_KEYS = 16_384
GGUF_TENSORS = 32_768  # in one file
GGUF_ARRAY_ITEMS = 2_000_000  # in one array; a large vocabulary has a quarter of a million
GGUF_STRINGS = 2_500_000  # in all the arrays of one file
JSON_ITEMS = 300_000  # in one document; an index has one per tensor
NAME_BYTES = 1_024
DIMENSIONS = 8
DIMENSION = 1 << 40
SHARDS = 4_096
TENSORS = 1_000_000  # in all the shards
LAYERS = 1_024
EXPERTS = 65_536  # in one layer
SLICES = 2_000_000  # in all the towers


def check_limit(where: object, what: str, value: int, limit: int) -> None:
    if value > limit:
        raise CheckpointError(
            f"{where} is damaged or not a model: {what} is {value:,}, and the limit is {limit:,}."
        )
