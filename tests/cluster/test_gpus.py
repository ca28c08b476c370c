import pytest

import jaxtrain
from jaxtrain.cluster import job
from jaxtrain.cluster.gpus import divide
from jaxtrain.cluster.launch import detect


@pytest.mark.parametrize(
    ("visible", "taken"),
    [
        ("abcd efgh", "abcd efgh"),  # a task for each node
        ("abcd abcd abcd abcd", "a b c d"),
        ("abcd efgh abcd efgh", "ab ef cd gh"),  # ranks dealt out in turn
        ("ab cd", "ab cd"),  # divided by the launcher already
        ("ab ab cd cd", "a b c d"),  # each task is shown the GPUs nearest to it
        ("abcd abcd abcd", "a b c"),
        ("- -", "- -"),
    ],
)
def test_shares(visible, taken):
    visible = [gpus.strip("-") for gpus in visible.split()]
    shares = zip(visible, divide(visible), strict=True)
    assert " ".join("".join(gpus[i] for i in share) or "-" for gpus, share in shares) == taken


@pytest.mark.parametrize(
    ("visible", "message"),
    [
        ("ab ab ab", "The 3 processes 0, 1, 2 have only 2 GPUs"),
        ("a a", "only 1 GPU between them"),
        ("ab bc", "The processes 0, 1 would share b"),
    ],
)
def test_no_gpu_is_shared(visible, message):
    with pytest.raises(jaxtrain.UsageError, match=message):
        divide(visible.split())


@pytest.mark.parametrize(
    ("variables", "flags", "peer", "gpus", "listens"),
    [
        ({"LOCAL_RANK": "0"}, {}, "efgh", "0,1,2,3", None),  # as under enroot
        ({"LOCAL_WORLD_SIZE": "2"}, {}, "abcd", "0,1", "127.0.0.1:29500"),
        ({}, {"local_device_ids": (3, 1)}, "ac", "1,3", None),
        ({}, {"coordinator": "localhost:7"}, "abcd", "0,1", "127.0.0.1:7"),
    ],
)
def test_joining(variables, flags, peer, gpus, listens, monkeypatch):
    """None listens on every interface: other hosts may know "localhost" by its name."""
    options, ports = {}, []
    monkeypatch.setenv("no_grpc_proxy", "")
    monkeypatch.setattr("jax.config.update", options.__setitem__)
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **given: options.update(given))
    monkeypatch.setattr(job, "_check_port", lambda host, port: ports.append(host))
    monkeypatch.setattr(job, "_gather", lambda ours, *_: [ours, list(peer)])
    monkeypatch.setattr(job.driver, "usable_gpus", lambda: list("abcd"))
    place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
    job.join(detect(place | variables, **flags))
    assert options["jax_cuda_visible_devices"] == gpus
    assert options["coordinator_bind_address"] == listens
    assert ports == ["127.0.0.1" if listens else ""]
