"""Token-level and segment-level estimators."""
