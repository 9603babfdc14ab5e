"""Private. What surrounds the training loop: the workdir, checkpoints, the log, the hosts and preemption."""
