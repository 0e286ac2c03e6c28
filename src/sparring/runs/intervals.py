from sparring.stats import Estimate

__all__ = ["Estimate"]
