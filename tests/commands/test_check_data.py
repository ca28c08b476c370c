import shutil
from pathlib import Path

from tests import tiny
from tests.data import samples


def test_clean_data(capsys):
    assert tiny.command("check-data", samples.one_folder(Path("data"))) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[:2]] == [["class", "train", "val"], ["blue", "24", "6"]]
    assert lines[-1] == "No problems."


def test_every_problem_of_a_folder_is_listed(capsys):
    root = samples.folders(Path("data"))
    samples.write(root / "train/red/2.png", b"")
    samples.write(root / "test/red/5.png", b"<html>")
    (root / "test/blue").rename(root / "test/bleu")
    shutil.copy(root / "train/green/1.png", root / "test/green/copy.png")
    assert tiny.command("check-data", root) == 2
    out, err = capsys.readouterr()
    for text in ("red/2.png", "red/5.png", "on: bleu", "no image of: blue", "share 1 identical"):
        assert text in out
    assert "3 problems" in err


def test_every_bad_row_of_a_table_is_listed(capsys):
    samples.write_images("a.png", "b.png", "c.png")
    rows = "file,label,split,group\na,x,train,p\nb,x,val,p\nc,,val,q\nd,x,train,q\na,x,val,p"
    samples.write("labels.csv", rows)
    assert tiny.command("check-data", "labels.csv") == 2
    out = capsys.readouterr().out
    assert [out.count(f"line {line}:") for line in range(2, 7)] == [0, 0, 1, 1, 1]
    assert "has the groups p in both" in out


def test_what_would_stop_a_run_is_a_problem(capsys):
    samples.write_images("data/images/1.png", "data/images/2.png")
    assert tiny.command("check-data", "data") == 2
    assert "too few classes to train on: images" in capsys.readouterr().out
    assert tiny.command("check-data", "data", "--config.data.test_split=test") == 2
    assert "has no split 'test'" in capsys.readouterr().out
