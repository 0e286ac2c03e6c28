"""Language models as policies. `docs/architecture.md` explains how the files fit together."""
