"""The losses that have no recorded case, in PyTorch and NCHW, and what their tests share."""

import math
from functools import partial

import jax
import numpy as np
import torch
import torchvision
from flax import nnx
from torch.nn import functional

from jaxtrain.interop.mapping import dotted
from jaxtrain.systems.neosr.losses import ContentLosses, LossSettings, load_constants
from jaxtrain.vision.features import efficientnet
from parity.report import GRADIENT_BOUND, OUTPUT_BOUND, relative_error

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def image_pair(*shape):
    rng = np.random.default_rng(0)
    target = rng.uniform(size=(*shape, 3))
    output = np.clip(0.8 * target + rng.normal(0.05, 0.1, target.shape), 0, 1)
    return output.astype(np.float32), target.astype(np.float32)


def to_torch(images):
    return torch.tensor(np.asarray(images, np.float64)).permute(0, 3, 1, 2)


def to_filters(kernel):
    return torch.tensor(np.asarray(kernel, np.float64)).permute(3, 2, 0, 1)


def mssim(x, y, window, padding):
    taps = torch.softmax(-((torch.arange(window).double() - window // 2) ** 2) / 4.5, 0)
    kernel, product = torch.outer(taps, taps).expand(3, 1, -1, -1), 1

    def mean(planes):
        return functional.conv2d(planes, kernel, padding=padding, groups=3)

    for level, power in enumerate((0.0448, 0.2856, 0.3001, 0.2363, 0.1333)):
        both, each = mean(x) * mean(y), mean(x) ** 2 + mean(y) ** 2
        ratio = (2 * (mean(x * y) - both) + 0.03**2) / (mean(x * x + y * y) - each + 0.03**2)
        if level == 4:
            ratio *= (2 * both + 0.01**2) / (each + 0.01**2)
        product *= ratio.mean() ** power
        x, y = (functional.avg_pool2d(z, 2, padding=[n % 2 for n in z.shape[2:]]) for z in (x, y))
    return 1 - product


def load_losses(**groups):
    """`ContentLosses` with its constants, as the trainer would bind them."""
    settings = LossSettings.parse(groups)
    return bound(nnx.eval_shape(lambda: ContentLosses(settings)), load_constants(settings))


def bound(module, arrays, prefix=""):
    graph, state = nnx.split(module)
    assert {prefix + dotted(p): v.shape for p, v in nnx.to_flat_state(state)} == {
        path: array.shape for path, array in arrays.items()
    }
    return nnx.merge(graph, nnx.map_state(lambda path, _: arrays[prefix + dotted(path)], state))


@nnx.jit
def value_and_gradient(losses, output, target):
    def total(output):
        return sum(losses(output, target, colour_target=target, key=jax.random.key(0)).values())

    return jax.value_and_grad(total)(output)


def errors(losses, reference, output, target):
    value, gradient = value_and_gradient(losses, output, target)
    x = to_torch(output).requires_grad_()
    expected = reference(x, to_torch(target))
    expected.backward()
    expected_gradient = x.grad.permute(0, 2, 3, 1)
    return relative_error(value, expected.item()), relative_error(gradient, expected_gradient)


def assert_matches(*arguments):
    value, gradient = errors(*arguments)
    assert value < OUTPUT_BOUND and gradient < GRADIENT_BOUND, (value, gradient)


def random_vgg(name, path):
    """torchvision's convolutions with random weights, which are also saved at `path`."""
    torch.manual_seed(0)
    vgg = torchvision.models.vgg
    features = vgg.make_layers(vgg.cfgs[{"vgg16": "D", "vgg19": "E"}[name]]).requires_grad_(False)
    for layer in features:
        layer.inplace = False
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight *= math.sqrt(6)  # He's scale, so that the deep layers see the image
    tensors = features.state_dict(prefix="features.") | {"classifier.0.weight": torch.ones(2, 2)}
    torch.save(tensors, path)
    return features.double()


def with_random_norms(model):
    """In evaluation mode, with statistics that keep even a deep network's maps near 1."""
    torch.manual_seed(0)
    for layer in model.requires_grad_(False).eval().modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.normal_(std=layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                tensor.uniform_(0.7, 1.3)
            for tensor in (layer.bias, layer.running_mean):
                tensor.normal_(std=0.2)
    return model


def resnet_maps(model, x):
    stem = model.bn1(model.conv1(x)).relu()
    stages = [model.maxpool, model.layer1, model.layer2, model.layer3]
    return [stem, *taps(stages, stem, (1, 2, 3))]


def random_backbone(name, path, depth=None):
    """The maps of torchvision's ResNet-101 or EfficientNet-B7, whose weights go to `path`.

    `depth` cuts each of the EfficientNet's stages short.
    """
    with torch.device("meta"):  # so that the layers that no loss reads take no time
        model = torchvision.models.get_model("resnet101" if name == "resnet" else "efficientnet_b7")
    if name == "resnet":
        del model.layer4, model.fc
    else:
        stem, *stages = model.features[:6]
        model.features = torch.nn.Sequential(stem, *(stage[:depth] for stage in stages))
        del model.classifier
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(1)
    torch.save(with_random_norms(model).state_dict(), path)
    if name == "resnet":
        return partial(resnet_maps, model.double())
    return partial(taps, model.double().features, indices=range(1, 6))


def shorten_efficientnet(monkeypatch):
    """Our B7 with one block in each stage. On CPUs the whole one takes minutes to differentiate."""
    monkeypatch.setattr(efficientnet, "B7", [stage._replace(depth=1) for stage in efficientnet.B7])


def random_alpha_beta(path):
    torch.manual_seed(1)
    weights = {name: torch.rand(1, 1475, 1, 1) for name in ("alpha", "beta")}
    torch.save(weights, path)
    return {name: tensor.double().flatten() for name, tensor in weights.items()}


def taps(features, x, indices):
    found = []
    for index, layer in enumerate(features[: max(indices) + 1]):
        x = layer(x)
        if index in indices:
            found.append(x)
    return found


def depthwise(x, line, **options):
    line = torch.tensor(line, dtype=x.dtype) / sum(line)
    planes = functional.conv2d(x.flatten(0, 1)[:, None], line.outer(line)[None, None], **options)
    return planes[:, 0].unflatten(0, x.shape[:2])


def dists(features, x, y, alpha, beta):
    def l2_pool(x):
        return (depthwise(x**2, [0.5, 1, 0.5], stride=2, padding=1) + 1e-12).sqrt()

    layers = [l2_pool if isinstance(f, torch.nn.MaxPool2d) else f for f in features]
    maps = ([image, *taps(layers, image, (3, 8, 15, 22, 29))] for image in (x, y))
    texture, structure = [], []
    for a, b in zip(*maps, strict=True):
        mean_a, mean_b = a.mean((2, 3)), b.mean((2, 3))
        texture.append((2 * mean_a * mean_b + 1e-6) / (mean_a**2 + mean_b**2 + 1e-6))
        variances = a.var((2, 3), correction=0) + b.var((2, 3), correction=0)
        covariance = (a * b).mean((2, 3)) - mean_a * mean_b
        structure.append((2 * covariance + 1e-6) / (variances + 1e-6))
    similarity = torch.cat(texture, 1) @ alpha + torch.cat(structure, 1) @ beta
    return 1 - similarity.mean() / (alpha.sum() + beta.sum())


def sliced(a, b, filters, stride):
    a, b = (functional.conv2d(x, filters, stride=stride).flatten(2).sort().values for x in (a, b))
    return functional.l1_loss(a, b)


def fdl(maps, x, y, filters, stride=1, phase_weight=1):
    def phase(spectrum):  # which of ±π a negative number gets is chance in PyTorch
        angle = spectrum.angle()
        return torch.where(angle < 1e-6 - math.pi, angle + 2 * math.pi, angle)

    loss = 0
    for a, b, bank in zip(maps(x), maps(y), filters, strict=True):
        a, b, bank = torch.fft.fft2(a), torch.fft.fft2(b), to_filters(bank[...])
        loss += sliced(a.abs(), b.abs(), bank, stride)
        loss += phase_weight * sliced(phase(a), phase(b), bank, stride)
    return loss


def dino_maps(model, x, layers, weights):
    """From transformers' `Dinov2Model`, with the positions sampled as the authors' release does."""
    gap_h, gap_w = (-side % 14 for side in x.shape[2:])
    x = functional.pad(x, (gap_w // 2, (gap_w + 1) // 2, gap_h // 2, (gap_h + 1) // 2), "reflect")
    grid = [side // 14 for side in x.shape[2:]]

    def positions(*_):
        table = model.embeddings.position_embeddings
        square = table[:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
        factors = [(cells + 0.1) / 37 for cells in grid]
        patches = functional.interpolate(square, scale_factor=factors, mode="bicubic")
        return torch.cat([table[:, :1], patches.flatten(2).mT], dim=1)

    model.embeddings.interpolate_pos_encoding = positions
    hidden = model(x, output_hidden_states=True).hidden_states
    tokens = [model.layernorm(hidden[layer + 1])[:, 1:] for layer in layers]
    return [w * t.mT.unflatten(2, grid) for w, t in zip(weights, tokens, strict=True)]


def cielab(x):
    """With the matrix that follows from sRGB's primaries and white."""
    primaries = torch.tensor([[0.64, 0.3, 0.15], [0.33, 0.6, 0.06], [0.03, 0.1, 0.79]]).double()
    white = 1 / torch.tensor([1.052156925, 1, 0.918357670], dtype=torch.float64)
    matrix = primaries * torch.linalg.solve(primaries, white) / white[:, None]
    linear = torch.where(x > 0.04045, ((x + 0.055) / 1.055) ** 2.4, x / 12.92)
    xyz, knee = torch.einsum("ij,bjhw->bihw", matrix, linear), 6 / 29
    f = torch.where(xyz > knee**3, xyz.clamp(min=1e-9) ** (1 / 3), xyz / (3 * knee**2) + 4 / 29)
    fx, fy, fz = f.unbind(1)
    return torch.stack([116 * fy - 16, 500 * (fx - fy), 200 * (fy - fz)], dim=1)


def msswd(x, y, filters, stride, levels):
    distances = []
    for bank in map(to_filters, filters):
        a, b = (functional.pad(cielab(z), [bank.shape[-1] // 2] * 4, "reflect") for z in (x, y))
        distances.append(sliced(a, b, bank, stride))
        x, y = (
            depthwise(functional.pad(z, [2] * 4, "reflect"), [1, 4, 6, 4, 1], stride=2)
            for z in (x, y)
        )
    return 0.1 * (sum(distances) if levels == "all" else distances[-1]) / len(filters)
