"""Real-ESRGAN's degradations (Wang et al., 2021), inside the compiled step."""

from jaxtrain.systems.neosr.degradations.degrader import Degrader

__all__ = ["Degrader"]
