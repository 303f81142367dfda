"""From requests to replies: the scheduler, the sampler, and the reading of what a model wrote."""
