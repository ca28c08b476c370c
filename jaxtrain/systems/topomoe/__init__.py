"""Topographic mixture-of-experts vision transformers, and the baselines they are compared with.

The architectures are those of Connor Lane's columnformers (github.com/clane9/columnformers).
Soft MoE is from Puigcerver et al., arXiv:2308.00951.
"""

from jaxtrain.systems import System

SYSTEM = System(
    __name__,
    models="model:ARCHITECTURES",
    option_file="option_file:TopoMoEJob",
    recognise_model="recognition:recognise",
)
