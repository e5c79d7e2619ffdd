"""Files on disk: saved results and checkpoints. Nothing here knows a driver or a kernel."""
