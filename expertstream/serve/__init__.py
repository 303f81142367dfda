"""The OpenAI API over HTTP. It needs the `serve` extra.

A request passes `guard`, is parsed by `schema` and made into a prompt by `prepare`, goes to the
scheduler as an `exchange`, and is written out by `responses` in the `shapes` of the API.
"""

from expertstream.serve.limits import Limits
from expertstream.serve.server import serve

__all__ = ["Limits", "serve"]
