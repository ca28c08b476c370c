"""Option files as editors save them and as people type them."""

from pathlib import Path

import pytest

import jaxtrain

FILES = {
    "job.yaml": "task: classification\nname: кот",
    "job.toml": 'task = "classification"\nname = "кот"',
    "job.json": '{"task": "classification", "name": "кот"}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_is_honoured(name, encoding):
    Path(name).write_text("\N{BYTE ORDER MARK}" + FILES[name], encoding)
    assert jaxtrain.load_config(name).name == "кот"


@pytest.mark.parametrize("name", FILES)
def test_no_other_encoding_is_guessed(name):
    Path(name).write_text(FILES[name], "cp1251")
    with pytest.raises(jaxtrain.UsageError, match=f"'{name}'.* Save it as UTF-8"):
        jaxtrain.load_config(name)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.yaml", "data:\n\tsource: a", "line 2.*Indent with spaces"),
        ("job.yaml", "lr: 1\nepochs:3\n", "the space after the colon"),
        ("job.yaml", 'data_dir: "C:\\data"', "single quotes"),
        ("job.toml", 'name = "C:\\data"', "single quotes"),
        ("job.toml", 'name = "C:\\Users\\me\\data"', "single quotes"),
        ("job.json", '{"lr": 1,}', "no comma after a last entry"),
        ("job.json", "\n", "holds no options"),
        ("job.yaml", "amp: !!bool maybe", "line 1: 'maybe' is not a valid bool"),
        ("job.yaml", "task: [classification]", "'task' must be one name"),
        ("job.yaml", "task: classification\noptimizer.lr: 1", "Nest 'lr' in 'optimizer'"),
    ],
)
def test_a_slip_gets_its_remedy(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(jaxtrain.UsageError, match=f"'{name}'.*{message}"):
        jaxtrain.load_config(name)


def test_a_number_as_a_key_is_text():
    Path("job.yaml").write_text("task: classification\ndata: {1: 2}")
    assert jaxtrain.load_config("job.yaml").to_dict()["data"]["1"] == 2
