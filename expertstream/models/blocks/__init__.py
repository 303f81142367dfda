"""The parts that architectures are built from. Calling one records its work on a pass."""
