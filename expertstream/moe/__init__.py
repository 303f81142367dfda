"""Routed experts behind one call: computed from mapped towers, or from slots."""
