"""Models whose KV cache, scratch and slots have a known, small amount of memory between them."""

from unittest import mock

import expertstream
from expertstream.runtime import host
from expertstream.runtime.plan import Machine


def load_tight(path, shared_bytes, **knobs):
    with mock.patch.object(host, "measure", lambda host_bytes=0: Machine(0, 1 << 40)):
        with expertstream.load(path, memory=1 << 34, **knobs) as roomy:
            fixed = (1 << 34) - roomy._runner.plan.shared_bytes
        return expertstream.load(path, memory=fixed + shared_bytes, **knobs)
