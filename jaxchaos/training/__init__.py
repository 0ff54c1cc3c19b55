"""Single runs: the training loop, its drivers, probes, recording and interface checks."""
