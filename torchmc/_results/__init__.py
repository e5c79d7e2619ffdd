from torchmc._results.chains import Chains

__all__ = ["Chains"]
