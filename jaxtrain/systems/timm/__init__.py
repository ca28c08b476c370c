"""The option files of Ross Wightman's timm (github.com/huggingface/pytorch-image-models).

Its models are in `vision`, or are converted. Any classifier exports in its checkpoint layout.
"""

from jaxtrain.systems import System

SYSTEM = System(__name__, option_file="option_file:TimmArgs")
