"""Configs: their fields, presets, checks and identity."""
