"""Policy losses. Each gives one term per position: a token, or a whole decision where there are no tokens."""

from sparring.learn.losses.base import Loss, Positions

__all__ = ["Loss", "Positions"]
