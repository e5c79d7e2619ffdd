"""`infer` as a sampler of other frameworks. Each module needs the extra of its own name."""
