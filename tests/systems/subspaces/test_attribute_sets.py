"""The layouts of CelebA and ChestX-ray14, under their recipes."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.config.tasks import create_task
from jaxtrain.data.settings import SourceSettings
from jaxtrain.data.sources import open_source

ATTRIBUTES = """6
Male Young Bald Eyeglasses Wearing_Hat Wearing_Necktie
1.png  1 -1  1 -1 -1 -1
2.png -1  1 -1 -1 -1 -1
3.png -1 -1 -1 -1  1 -1
4.png  1  1 -1  1 -1  1
5.png  1 -1 -1 -1 -1 -1
6.png -1 -1 -1 -1 -1 -1
"""
FINDINGS = ("No Finding", "Mass|Edema", "Pleural_Thickening")


def task(variant, source):
    config = jaxtrain.load_config(f"configs/subspaces.py:{variant}", {"data.source": source})
    return create_task(config.to_dict())


def celeba(images="img_align_celeba", lists=("", "")):
    face = np.zeros((218, 178, 3), np.uint8)
    face[40:] = 255
    for folder in (images, *lists):
        Path("celeba", folder).mkdir(parents=True, exist_ok=True)
    for number in range(1, 7):
        Image.fromarray(face).save(f"celeba/{images}/{number}.png")
    Path("celeba", lists[0], "list_attr_celeba.txt").write_text(ATTRIBUTES, newline="\r\n")
    parts = "1.png 0\n3.png 0\n2.png 0\n4.png 1\n5.png 2\n6.png 2\n"
    Path("celeba", lists[1], "list_eval_partition.txt").write_text(parts)
    return task("celeba", "celeba")


def chest_xray(count):
    Path("cxr/images").mkdir(parents=True)
    rows = [f"{n}.png,{FINDINGS[n % 3]},0,{n // 2}\n" for n in range(count + 1)]
    header = "Image Index,Finding Labels,Follow-up #,Patient ID\n"
    Path("cxr/Data_Entry_2017_v2020.csv").write_text(header + "".join(rows))
    Path("cxr/train_val_list.txt").write_text("\n".join(f"{n}.png" for n in range(count, 0, -1)))
    Path("cxr/test_list.txt").write_text("0.png")


@pytest.mark.parametrize("layout", [(), ("Img/img_align_celeba", ("Anno", "Eval"))])
def test_celeba_has_five_labels_no_bare_faces_and_no_top_rows(layout):
    faces = celeba(*layout)
    assert faces.classes == ("Bald", "Eyeglasses", "Wearing_Necktie", "Wearing_Hat", "Male")
    train, val, test = (faces.examples(s, training=s == "train") for s in ("train", "val", "test"))
    assert train.labels.tolist() == [[1, 0, 0, 0, 1], [0, 0, 0, 1, 0]]
    assert (val.labels.tolist(), len(test), train.minterms_per_batch) == ([[0, 1, 1, 0, 1]], 1, 5)
    for examples in (train, val):
        image = examples.load(0, np.random.default_rng(0))["image"]
        assert (image.shape, image.min()) == ((40, 40, 3), 255)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("list_attr_celeba.txt", ATTRIBUTES[:-4], "line 8: write a file's name, then 1 or -1"),
        ("list_attr_celeba.txt", ATTRIBUTES.replace("Bald", "Balt"), "Did you mean 'Balt'"),
        ("list_eval_partition.txt", "1.png 3", "line 1: write a file's name, then 0, 1 or 2"),
        ("list_eval_partition.txt", "7.png 0", "no row for '7.png'"),
        ("list_eval_partition.txt", "1.png 0\n1.png 2", "line 2: '1.png' is in line 1 too"),
        ("list_eval_partition.txt", None, "but not its splits"),
        ("img_align_celeba/3.png", None, "line 2: there is no '3.png'"),
    ],
)
def test_a_damaged_celeba_is_named(file, content, message):
    faces, path = celeba(), Path("celeba", file)
    path.write_text(content) if content else path.unlink()
    with pytest.raises(jaxtrain.UsageError, match=message):
        faces.examples("train", training=True)


def test_celeba_as_csv_files():
    expected = celeba().examples("train", training=True).labels
    for path, header in {
        "attr_celeba": "image_id,",
        "eval_partition": "image_id,partition\n",
    }.items():
        text = Path(f"celeba/list_{path}.txt")
        content = re.sub(" +", ",", text.read_text().removeprefix("6\n"))
        text.rename(text.with_suffix(".csv")).write_text(header + content)
    labels = task("celeba", "celeba").examples("train", training=True).labels
    np.testing.assert_array_equal(labels, expected)


def test_chest_xray_labels_follow_the_order_of_the_list():
    chest_xray(11)
    for number in range(12):
        Image.new("L", (8, 8), number).save(f"cxr/images/{number}.png")
    scans = task("cxr14", "cxr")
    assert scans.classes == ("Edema", "Mass", "No Finding", "Pleural_Thickening")
    train = scans.examples("train", training=True)
    # Of the two images after the cut, one is of a patient in training.
    assert [len(scans.examples(s, training=False)) for s in ("train", "val", "test")] == [9, 1, 1]
    for index in range(len(train)):
        example = train.load(index, np.random.default_rng(0))
        number = example["image"][0, 0, 2]
        assert (number, train.groups[index]) == (11 - index, str(number // 2))
        assert set(np.compress(example["label"], scans.classes)) == {
            *FINDINGS[number % 3].split("|")
        }


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("Data_Entry_2017_v2020.csv", "Image Index,Finding Labels\n1.png,", "line 2: the findings"),
        ("Data_Entry_2017_v2020.csv", "Image Index,Finding Labels\n1,a\n1,b", "in line 2 too"),
        ("train_val_list.txt", "1.png\n1.png", "in line 1 too"),
        ("train_val_list.txt", "", "is empty"),
    ],
)
def test_a_damaged_chest_xray_is_named(file, content, message):
    chest_xray(2)
    Path("cxr", file).write_text(content)
    with pytest.raises(jaxtrain.UsageError, match=f"{file}.*{message}"):
        open_source(SourceSettings(source="cxr"))["train"]()


def test_the_whole_chest_xray_list_is_cut_where_the_original_cuts_it():
    chest_xray(78_550)
    for allow_overlap, count in ((True, 6), (False, 5)):  # the cut divides one patient's images
        settings = SourceSettings(source="cxr", skip_broken=True, allow_overlap=allow_overlap)
        assert len(open_source(settings)["val"]()) == count
