"""More than one process: Ray workers for rollouts, and data parallelism for updates."""
