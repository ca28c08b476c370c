"""A config past a stated limit is refused before it is expanded."""

from pathlib import Path

import pytest

import jaxtrain


def aliases(template):
    lines = ["a0: &a0 {x: 1}"]
    for level in range(1, 12):
        lines.append(f"a{level}: &a{level} " + template.format(", ".join([f"*a{level - 1}"] * 9)))
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("job.yaml", aliases("[{}]"), "over 100,000 values"),
        ("job.yaml", aliases("{{<<: [{}]}}"), "over 100,000 values"),
        ("job.yaml", "scale: &a [*a]", "over 32 levels"),
        ("job.json", '{"a":' * 40 + "1" + "}" * 40, "over 32 levels"),
        ("job.toml", "a" + ".a" * 40 + " = 1", "over 32 levels"),
        ("job.yaml", "# " + "x" * 2**20, "larger than 1 MiB"),
    ],
    ids=["lists", "merges", "cycle", "json", "toml", "size"],
)
def test_limits(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(jaxtrain.UsageError, match=message):
        jaxtrain.load_config(name)


def test_ordinary_aliases_work():
    Path("job.yaml").write_text("task: classification\nepochs: &n 3\nlog_every: *n\n")
    assert jaxtrain.load_config("job.yaml").log_every == 3
