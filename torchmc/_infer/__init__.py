from torchmc._infer.infer import infer

__all__ = ["infer"]
