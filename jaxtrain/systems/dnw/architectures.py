"""The models by name. They train as classifiers."""

from functools import partial

from jaxtrain.models.architecture import Architecture
from jaxtrain.systems.dnw.checkpoints import DNWLayout
from jaxtrain.systems.dnw.diagnostics import WiringDiagnostics
from jaxtrain.systems.dnw.models import options, tiny
from jaxtrain.systems.dnw.models.mobilenet import MobileNetV1CIFAR
from jaxtrain.systems.dnw.models.mobilenet_like import MobileNetV1Like

_wired = partial(
    Architecture,
    synonyms=options.SYNONYMS,
    checkpoint_layout=lambda settings: DNWLayout(),
    diagnostics=WiringDiagnostics(),
)

ARCHITECTURES = {
    "dnw_static": _wired(tiny.StaticNeuralGraph, options.StaticOptions),
    "dnw_discrete_time": _wired(tiny.DiscreteTimeNeuralGraph, options.DiscreteTimeOptions),
    "dnw_continuous_time": _wired(tiny.ContinuousTimeNeuralGraph, options.ContinuousTimeOptions),
    "mobilenet_v1_cifar": _wired(MobileNetV1CIFAR, options.MobileNetOptions),
    "mobilenet_v1_like": _wired(MobileNetV1Like, options.MobileNetLikeOptions),
}
