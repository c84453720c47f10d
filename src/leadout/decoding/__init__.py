"""The vocabulary of decoding: requests, draft trees, the protocols and the sampler."""
