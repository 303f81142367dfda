"""Routing traces: recording and reading them, describing them, and replaying them."""
