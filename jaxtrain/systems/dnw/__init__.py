"""Networks that learn their own sparse wiring.

After "Discovering Neural Wirings" by Wortsman, Farhadi and Rastegari, arXiv:1906.00586.
"""

from jaxtrain.systems import System

SYSTEM = System(
    __name__,
    models="architectures:ARCHITECTURES",
    option_file="option_file:DNWExperiment",
    commands={"wiring": "command"},
)
