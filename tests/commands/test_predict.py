import csv
import json
from pathlib import Path

import numpy as np
import pytest

from tests import tiny
from tests.data import samples


def test_a_folder_to_json_lines_agrees_with_validation(run):
    assert tiny.command("predict", run, run.parent / "data/test", "--output=new/out.jsonl") == 0
    rows = [json.loads(line) for line in Path("new/out.jsonl").read_text().splitlines()]
    assert [row["class"] for row in rows] == [row["file"].split("/")[0] for row in rows]
    assert rows[0]["probability"] + rows[0]["probability_2"] + rows[0]["probability_3"] == (
        pytest.approx(1, abs=2e-6)
    )
    loss = -np.log([row["probability"] for row in rows]).mean()
    assert loss == pytest.approx(tiny.rows(run, "val")[-1]["class_loss"], abs=1e-5)


def test_names_stay_text_in_a_spreadsheet(run):
    samples.write("=1+1,é.png", samples.encoded(samples.colours(1)[0][0]))
    names = "--config.data.classes=-blue,+green,@red"
    assert tiny.command("predict", run, "=1+1,é.png", "--output=out.csv", names) == 0
    (row,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (row["file"], row["class"]) == ("'=1+1,é.png", "'-blue")
    assert {row["class_2"], row["class_3"]} == {"'+green", "'@red"}


def test_a_broken_image_leaves_the_old_output_or_is_skipped(run, capsys):
    samples.one_folder(Path("new"), 18)
    samples.write("new/green/4.png", b"")
    samples.write("out.csv", "mine")
    assert tiny.command("predict", run, "new", "--output=out.csv", "--overwrite") == 2
    assert "green/4.png" in capsys.readouterr().err
    assert Path("out.csv").read_text() == "mine"

    skipping = "--overwrite", "--config.data.skip_broken"
    assert tiny.command("predict", run, "new", "--output=out.csv", *skipping) == 0
    assert "skipped 1 broken" in capsys.readouterr().err
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert len(rows) == 17
    assert all(row["file"].startswith(row["class"]) for row in rows)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere", "--output=a.csv"], "does not exist"),
        (["empty", "--output=a.csv"], "holds no images"),
        (["a.png", "--output=a.png"], "End its name in .csv"),
        (["a.png", "--output=a.png/a.csv"], "Cannot write"),
        (["a.png", "--output=a.csv", "--top_k=0"], "above 0"),
    ],
)
def test_mistakes(run, capsys, words, message):
    Path("empty").mkdir()
    samples.write_images("a.png")
    assert tiny.command("predict", run, *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [["wiring"], ["predict", ".", "--config.data.source=other"]])
def test_no_output_replaces_the_training_data(run, capsys, command):
    output = f"--output={run.parent / 'data'}"
    assert tiny.command(command[0], run, *command[1:], output) == 2
    assert "holds data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "images", "file"),
    [("predict", ".", "data/labels.csv"), ("features", "--images=.", "data/scans.h5")],
)
def test_no_output_replaces_a_file_among_the_data(run, capsys, command, images, file):
    samples.write(file, "mine")
    words = command, run, images, "--config.data.source=data", f"--output={file}", "--overwrite"
    assert tiny.command(*words) == 2
    assert "holds data" in capsys.readouterr().err
    assert Path(file).read_text() == "mine"
