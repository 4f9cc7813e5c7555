"""The train step, and the loop, checkpoints and records around it."""
