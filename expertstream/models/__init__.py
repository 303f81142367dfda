"""Shared blocks, and one short file per architecture that puts them together."""
