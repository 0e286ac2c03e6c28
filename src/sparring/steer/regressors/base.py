from sparring.steer.scorer import Query

__all__ = ["Query"]
