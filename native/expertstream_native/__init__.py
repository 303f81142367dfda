"""Emits vector code for each weight format and instruction set. It knows nothing of MoE."""
