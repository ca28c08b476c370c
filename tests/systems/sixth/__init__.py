"""A small system, which `test_adding.py` adds to the table. It has one of everything."""

from jaxtrain.systems import System

SYSTEM = System(
    __name__,
    models="model:ARCHITECTURES",
    option_file="option_file:ProbeOptions",
    commands={"rank": "command"},
)
