"""Samplers: what draws a language model's tokens, in this process or on an inference server."""

from sparring.policies.lm.samplers.base import Completion, Sampler, SamplingParams, Weights

__all__ = ["Completion", "Sampler", "SamplingParams", "Weights"]
