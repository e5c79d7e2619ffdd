"""The map between a prior's named, constrained values and one flat real vector."""
