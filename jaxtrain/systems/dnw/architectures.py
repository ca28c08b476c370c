"""The models by name. They train as classifiers."""

from functools import partial

from jaxtrain.models.architecture import Architecture
from jaxtrain.systems.dnw.checkpoints import DNWLayout
from jaxtrain.systems.dnw.diagnostics import SparsityDiagnostics, WiringDiagnostics
from jaxtrain.systems.dnw.models import options, tiny
from jaxtrain.systems.dnw.models.mobilenet import MobileNetV1CIFAR
from jaxtrain.systems.dnw.models.mobilenet_like import MobileNetV1Like
from jaxtrain.systems.dnw.models.sparse_resnet import DEPTHS, SparseResNet
from jaxtrain.systems.dnw.sparse_checkpoints import SparseResNetLayout

_wired = partial(
    Architecture,
    synonyms=options.SYNONYMS,
    checkpoint_layout=lambda settings: DNWLayout(),
    diagnostics=WiringDiagnostics(),
)
_sparse = partial(
    Architecture,
    SparseResNet,
    options.SparseResNetOptions,
    checkpoint_layout=SparseResNetLayout,
    diagnostics=SparsityDiagnostics(),
)

ARCHITECTURES = {
    "dnw_static": _wired(tiny.StaticNeuralGraph, options.StaticOptions),
    "dnw_discrete_time": _wired(tiny.DiscreteTimeNeuralGraph, options.DiscreteTimeOptions),
    "dnw_continuous_time": _wired(tiny.ContinuousTimeNeuralGraph, options.ContinuousTimeOptions),
    "mobilenet_v1_cifar": _wired(MobileNetV1CIFAR, options.MobileNetOptions),
    "mobilenet_v1_like": _wired(MobileNetV1Like, options.MobileNetLikeOptions),
    "sparse_resnet": _sparse(),
    **{f"sparse_{name}": _sparse(depth) for name, depth in DEPTHS.items()},
}
