"""The surrogate fitted to log density values."""
