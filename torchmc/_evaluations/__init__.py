from torchmc._evaluations.archive import Archive
from torchmc._evaluations.program import Program
from torchmc._evaluations.um_bridge import UMBridge

__all__ = ["Archive", "Program", "UMBridge"]
