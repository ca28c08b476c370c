"""Reading what torch and safetensors write, refusing the rest, and writing for them."""

import argparse
import collections
import io
import os
import pickle
import random
import struct
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from jaxtrain.errors import ReportedError, UsageError
from jaxtrain.interop import torch_writer
from jaxtrain.interop.files import read_file, write_files
from jaxtrain.interop.layout import CheckpointLayout
from jaxtrain.interop.unpickling import Inert

FORMATS = ("zip", "legacy", "safetensors")


def save(content, kind="zip", **options):
    path = Path("file.pt")
    if kind == "safetensors":
        safetensors.torch.save_file({k: v.contiguous().clone() for k, v in content.items()}, path)
    else:
        torch.save(content, path, _use_new_zipfile_serialization=kind == "zip", **options)
    return path


def assortment():
    base = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    types = ["float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]
    return {name: (9 * base).to(getattr(torch, name)) for name in types} | {
        "base": base,
        "transposed": base.T,
        "strided": base[1:, ::2],
        "expanded": base[2].expand(3, 6),
        "scalar": base[3, 3],
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(base + 1),
    }


def assert_equal(arrays, tensors):
    assert arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert f"torch.{arrays[name].dtype}" == str(tensor.dtype)
        expected = tensor.detach().double().numpy()
        np.testing.assert_array_equal(arrays[name].astype(np.float64), expected, strict=True)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_type_and_stride_is_read(kind):
    arrays = read_file(save(assortment(), kind))
    assert_equal(arrays, assortment())
    assert np.shares_memory(arrays["base"], arrays["strided"]) == (kind != "safetensors")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_newer_protocols_and_types_are_read(protocol):
    tagged = torch.ones(2)
    tagged.note = "an attribute changes how a tensor is pickled"
    tensors = assortment() | {"tagged": tagged, "small": torch.ones(2).to(torch.float8_e4m3fn)}
    assert_equal(read_file(save(tensors, pickle_protocol=protocol)), tensors)


def test_a_tensor_from_xla_is_read_and_a_pending_sign_is_refused():
    class OnXla:
        def __reduce__(self):
            rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
            return rebuild, (torch.arange(3.0), torch.float32, "xla:0", False)

    assert read_file(save({"weight": OnXla()}))["weight"].tolist() == [0, 1, 2]
    with pytest.raises(UsageError, match="resolve_neg"):
        read_file(save({"weight": torch.tensor([1 + 2j]).conj().imag}))


def test_a_file_without_checksums_is_read(request):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    assert_equal(read_file(save(assortment())), assortment())


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_other_objects_stay_inert(kind):
    others = {
        "trap": Trap(),
        "args": argparse.Namespace(lr=0.1, seen={1, 2}),
        "meters": collections.deque([np.arange(3)]),
        "teacher": torch.nn.Linear(2, 2),
    }
    numbers = {"best": np.float64(0.5), "iter": np.int64(7)}
    content = read_file(save({"model": assortment()} | others | numbers, kind))
    assert not Path("ran").exists()
    assert all(isinstance(content[name], Inert) for name in others)
    assert (content["best"], content["iter"]) == (0.5, 7)
    assert_equal(content["model"], assortment())


@pytest.mark.parametrize("key", [None, "model", "state_dict", "params", "student"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "module._orig_mod.module."])
def test_wrappers_and_prefixes_come_off(key, prefix):
    state = {f"{prefix}a._orig_mod.weight": torch.ones(2), f"{prefix}b": torch.ones(())}
    content = {key: state, "epoch": 3, "loss": torch.tensor(0.5)} if key else state
    snapshot = CheckpointLayout().read(save(content))
    assert list(snapshot.weights) == ["a.weight", "b"]
    assert (snapshot.epochs, snapshot.loss) == ((4, 0.5) if key else (None, None))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (torch.nn.Linear(2, 2), "a pickled torch.nn.modules.linear.Linear"),
        ({"g": {"w": 1}, "d": [2]}, r"'g' \(dict\), 'd' \(list\)"),
        ({}, "holds nothing"),
    ],
)
def test_a_file_without_one_state_dict_says_what_it_holds(content, cause):
    with pytest.raises(UsageError, match=cause):
        CheckpointLayout().read(save(content))


def archive(entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as file:
        for name, data in entries.items():
            file.writestr(name, data)
    return buffer.getvalue()


def entries_of(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def refusal(data):
    """The message, which must come within bounded memory."""
    Path("bad.pt").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"bad\.pt") as error:
            CheckpointLayout().read(Path("bad.pt"))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    return str(error.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"epochs: 3", "neither a PyTorch nor"),
        (pickle.dumps({"a": 1}), "torch.save did not write"),
        (archive({"photos/a.jpg": b""}), "zip archive of other files"),
        (struct.pack("<Q", 2**31) + b"{}", "cut off"),
        (struct.pack("<Q", 2**60) + b"{}", "cut off"),
        (archive({"a/data.pkl": b"\x80\x04\x8e" + struct.pack("<Q", 2**40)}), "damaged"),
        (archive({"a/data.pkl": b"\x80\x02}r\xff\xff\xff\x7f."}), "holds nothing"),
        (archive({"a/data.pkl": bytes(2**25)}, zipfile.ZIP_DEFLATED), "far more than its size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impostor_is_named(data, cause):
    assert cause in refusal(data)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_off_file_is_named(kind):
    data = save(assortment(), kind).read_bytes()
    for length in (30, 200, len(data) // 2, len(data) - 1):
        assert "is cut off" in refusal(data[:length])


@pytest.mark.parametrize("kind", ["zip", "legacy"])
@pytest.mark.parametrize("claim", ["storage", "shape", "broadcast"])
def test_a_size_beyond_the_file_is_refused(kind, claim):
    path = save({"w": torch.ones(1).expand(77) if claim == "broadcast" else torch.ones(77)}, kind)
    huge = b"\x8a\x05" + (2**36).to_bytes(5, "little")
    old = b"KM\x85" if claim != "storage" else b"KMt" if kind == "zip" else b"KMNt"
    entries = entries_of(path) if kind == "zip" else {"": path.read_bytes()}
    assert any(old in data for data in entries.values())
    entries = {name: data.replace(old, huge + old[2:]) for name, data in entries.items()}
    assert "claims" in refusal(archive(entries) if kind == "zip" else entries[""])


def test_a_flipped_bit_in_a_zip_is_noticed():
    data = save({"w": torch.ones(8)}).read_bytes()
    assert "CRC" in refusal(data.replace(struct.pack("<f", 1), struct.pack("<f", 4), 1))


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        here, there, span = rng.randrange(len(data)), rng.randrange(len(data)), rng.randrange(12)
        data[here : here + rng.choice([0, 1, span])] = rng.choice(
            [rng.randbytes(1), data[there : there + span], b"\xff" * 4, b"\x00"]
        )
    return bytes(data)


@pytest.mark.filterwarnings("ignore:invalid .*escape")
@pytest.mark.parametrize("kind", [*FORMATS, "pickle"])
def test_fuzzed_files_are_read_or_refused(kind):
    """FUZZ_ROUNDS asks for a longer search."""
    tensors = {name: assortment()[name] for name in ("bfloat16", "strided", "parameter")}
    model = collections.OrderedDict(tensors)
    content = {"model": model, "epoch": np.int64(1), "args": argparse.Namespace(a=[{1}, None])}
    path = (
        save(tensors, kind)
        if kind == "safetensors"
        else save(content, kind.replace("pickle", "zip"))
    )
    original, rng, outcomes = path.read_bytes(), random.Random(0), collections.Counter()
    entries = entries_of(path) if kind == "pickle" else {}
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 1000))):
        path.unlink()  # overwriting would wait for the disk
        if entries:  # with a fresh checksum, so that the damage reaches the unpickler
            changed = {"file/data.pkl": mutate(entries["file/data.pkl"], rng)}
            path.write_bytes(archive(entries | changed))
        else:
            path.write_bytes(mutate(original, rng))
        try:
            for array in CheckpointLayout().read(path).weights.values():
                array.tobytes()
            outcomes["read"] += 1
        except UsageError:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 20


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_torch_reads_what_we_write(name):
    kernel = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {
        "kernel": kernel.transpose(2, 0, 1),
        "brain": kernel.astype(ml_dtypes.bfloat16),
        "half": kernel.astype(np.float16),
        "count": np.array(2**40),
        "empty": np.zeros((0, 2), np.float32),
    }
    write_files({Path(name): arrays})
    assert_equal(arrays, torch.load(name, weights_only=True))
    Path("plain").touch()
    assert Path(name).stat().st_mode == Path("plain").stat().st_mode


def test_plain_values_and_ties_survive():
    plain = {"a": [None, True, -129, 2**40, 0.1, float("inf"), "é"], 3: ((), {})}
    tied = np.ones(3, np.float32)
    write_files({Path("out.pt"): {"plain": plain, "one": tied, "two": tied}})
    content = torch.load("out.pt", weights_only=True, mmap=True)
    assert content["plain"] == plain
    assert content["one"].data_ptr() == content["two"].data_ptr()
    assert content["one"].data_ptr() % 64 == 0


def test_a_write_that_reads_back_wrong_replaces_nothing(monkeypatch):
    write = torch_writer.write_zip
    monkeypatch.setattr(torch_writer, "write_zip", lambda path, _: write(path, {"w": np.ones(2)}))
    Path("a.pt").write_text("old")
    with pytest.raises(ReportedError, match=r"b\.pt' did not read back"):
        write_files({Path("a.pt"): {"w": np.ones(2)}, Path("b.pt"): {"w": np.zeros(2)}})
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a.pt", "old")]
