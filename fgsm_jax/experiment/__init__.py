"""From a config to data, a model and a method, then training and evaluation."""
