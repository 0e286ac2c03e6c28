"""Turn-level estimators, which give each decision its own advantage."""
