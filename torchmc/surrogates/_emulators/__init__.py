"""Regressions from parameters to a model's outputs or its log likelihood."""
