"""Running compiled code: compiling and caching kernels, the thread pool, and the tape."""
