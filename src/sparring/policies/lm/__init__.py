"""Language models as policies. `policy.py` joins a chat renderer, a sampler and a trainable model."""
