"""Compiled code: threads, the tape that a pass is recorded on, and the operations on it."""
