"""Visual-semantic subspaces: an embedding in which logical queries are subspaces."""

from jaxtrain.systems import System

SYSTEM = System(
    __name__,
    models="models:ARCHITECTURES",
    tasks={"subspaces": "task:Subspaces"},
    option_file="option_file:SubspacesOptions",
    commands={"retrieve": "command"},
    files=[
        r"evaluations/[^/]+/(minterm_kernel\.png|per_minterm\.csv|queries\.csv)",
        r"retrievals/[^/]+/(ranking\.csv|contact_sheet\.png)",
    ],
)
