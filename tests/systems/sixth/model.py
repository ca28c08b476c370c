from collections import OrderedDict

from flax import nnx

from jaxtrain.interop.layout import CheckpointLayout, training_entries
from jaxtrain.models.architecture import Architecture
from jaxtrain.schema import Options


class ProbeSize(Options):
    img_size: int = 8
    num_classes: int = 10


class LinearProbe(nnx.Module):
    def __init__(self, options, *, rngs):
        self.fc = nnx.Linear(3 * options.img_size**2, options.num_classes, rngs=rngs)

    def __call__(self, images):
        return self.fc(images.reshape(len(images), -1))


class ProbeLayout(CheckpointLayout):
    weight_keys, step_keys = ("probe",), ("updates",)

    def write(self, snapshot, path):
        content = {"probe": OrderedDict(snapshot.weights), "updates": snapshot.step}
        return {path: content | training_entries(snapshot)}


ARCHITECTURES = {
    "linear_probe": Architecture(LinearProbe, ProbeSize, checkpoint_layout=lambda _: ProbeLayout())
}
