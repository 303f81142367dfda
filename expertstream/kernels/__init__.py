"""The mathematics of a model. Calling an operation records its kernels on a tape."""
