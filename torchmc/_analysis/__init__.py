from torchmc._analysis.compare import compare
from torchmc._analysis.predict import Prediction, predict
from torchmc._analysis.reweight import reweight

__all__ = ["Prediction", "compare", "predict", "reweight"]
