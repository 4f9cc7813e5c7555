"""To and from PyTorch. Only this package imports torch, and only when it has to."""
