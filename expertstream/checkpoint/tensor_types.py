"""How many bytes a row of each tensor type takes.

The `gguf` package has the same figures for all but the newest, and a test holds us to them. It is
not imported here because that would take longer than opening a model does.
"""

from expertstream.errors import CheckpointError, UnsupportedError

# Number in a GGUF file: name, elements in a block, bytes in a block.
GGML_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 40),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}

# Name in a safetensors header: elements in a block, bytes in a block.
SAFETENSORS_TYPES = {
    "F4": (2, 1),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), (4, 3)),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), (1, 1)),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), (1, 1)),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), (1, 2)),
    **dict.fromkeys(("U32", "I32", "F32"), (1, 4)),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), (1, 8)),
}

BLOCKS = {name: (items, size) for name, items, size in GGML_TYPES.values()} | SAFETENSORS_TYPES
UNKNOWN_TYPE = "unknown type number"  # and the number: only `open_headers` gives such a tensor
FLOAT_TYPES = frozenset({"F32", "F16", "BF16"})
# The types whose bytes alone give the weights, with no scales kept in another tensor.
WEIGHT_TYPES = FLOAT_TYPES | {name for name, items, _ in GGML_TYPES.values() if items > 1}


def row_bytes(type: str, columns: int) -> int:
    """The bytes that `columns` elements of this type take."""
    if type not in BLOCKS:
        raise UnsupportedError(f"Unknown tensor type {type!r}. Known: {', '.join(BLOCKS)}.")
    items, size = BLOCKS[type]
    if columns % items:
        raise CheckpointError(f"A row of {type} holds a multiple of {items} values, not {columns}.")
    return columns // items * size
