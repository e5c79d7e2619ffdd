from torchmc._evaluations.archive import Archive

__all__ = ["Archive"]
