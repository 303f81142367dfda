"""The operating system: memory, mappings, direct reads, wake-ups, limits and signals."""
