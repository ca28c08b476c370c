"""Single-image super-resolution, after neosr."""

from jaxtrain.systems import System

SYSTEM = System(
    __name__,
    models="models:ARCHITECTURES",
    tasks={"superres": "task:SuperResolution"},
    option_file="option_file:NeosrOptions",
    files=[r"evaluations/[^/]+/images\.csv"],
    data_task="data.folders:task_for",
    describe_file="bare_files:describe",
    refuse_model="models:refuse_missing",
)
