"""Look-up tables. A token needs one row, so a table stays on disk unless it is needed whole."""

import numpy as np

from expertstream.checkpoint import Tensor
from expertstream.compute.jit import F32x2
from expertstream.compute.native import c_function
from expertstream.compute.tape import Tape
from expertstream.platform.memory import address_of


class Embedding:
    def __init__(self, tensor: Tensor, resident: np.ndarray | None = None) -> None:
        self.tensor, self.resident = tensor, resident

    def __call__(self, tape: Tape, ids: np.ndarray) -> F32x2:
        """The rows, side by side, for the id or ids that each token has when the tape runs."""
        tensor, resident = self.tensor, self.resident
        width, row_bytes = tensor.shape[1], tensor.row_bytes
        out, row = tape.new(len(ids), ids[0].size * width), tape.new(row_bytes, dtype=np.uint8)
        dequantize = c_function(tape.native.format(tensor.type).dequantize, 3)
        row_address, out_address, live = address_of(row), address_of(out), tape.live

        def look_up() -> None:
            for token, number in enumerate(ids[: live[0]].ravel().tolist()):
                if resident is None:
                    tensor.file.read_into(row, tensor.offset + number * row_bytes)
                else:
                    row[:] = resident[number]
                dequantize(row_address, out_address + token * width * 4, width)

        tape.add_python(look_up)
        return out
