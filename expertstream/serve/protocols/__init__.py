"""The protocols. To add one, subclass `Order` in a file of its own, and list it here.

None of this needs HTTP:

    order = PROTOCOLS["/v1/chat/completions"](model, body)
    ...  # run each of `order.jobs`
    response = order.whole([job.choice(request) for job, request in finished])
"""

from expertstream.serve.protocols.chat import ChatCompletions
from expertstream.serve.protocols.completions import Completions
from expertstream.serve.protocols.embeddings import Embeddings
from expertstream.serve.protocols.messages import Messages
from expertstream.serve.protocols.order import Order
from expertstream.serve.protocols.responses import Responses

__all__ = ["PROTOCOLS", "Order", "protocol_at"]

PROTOCOLS: dict[str, type[Order]] = {
    kind.path: kind for kind in (ChatCompletions, Completions, Embeddings, Messages, Responses)
}


def protocol_at(path: str) -> type[Order]:
    """The protocol in whose shape errors at this path, or below it, are given."""
    return next((kind for start, kind in PROTOCOLS.items() if path.startswith(start)), Order)
