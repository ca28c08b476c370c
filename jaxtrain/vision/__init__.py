"""What several systems share: tasks on images and on arrays, ResNets, ViTs and feature networks."""

from jaxtrain.systems import System

SYSTEM = System(
    __name__,
    models="models:ARCHITECTURES",
    recognise_model="models.recognition:recognise",
    tasks={
        "classification": "classification.task:Classification",
        "multilabel": "classification.multilabel:MultiLabel",
    },
    files=[
        r"evaluations/[^/]+/(average_precision|confusion_matrix)\.png",
        r"evaluations/[^/]+/(confusions|per_class)\.csv",
    ],
)
