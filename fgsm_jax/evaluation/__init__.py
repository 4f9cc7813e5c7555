"""Robustness evaluation of any function from images to logits."""
