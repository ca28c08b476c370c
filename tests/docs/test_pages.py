"""What every page of the manual must keep true. Building the site checks the anchors of links."""

import re
import shlex

import pytest

import jaxtrain
from jaxtrain import commands
from jaxtrain.config.tasks import find_task, list_tasks
from scripts import reference
from tests.conftest import ROOT
from tests.docs.pages import DOCS, PAGES, blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def test_the_generated_pages_are_current():
    stale = [path.name for path, text in reference.pages() if path.read_text() != text]
    assert not stale, "run python -m scripts.reference"


def test_the_site_lists_every_page():
    listed = re.findall(r"- (\S+\.md)", (ROOT / "mkdocs.yml").read_text())
    assert sorted(DOCS / name for name in listed) == sorted(DOCS.rglob("*.md"))


@each_page
def test_every_command_parses(page):
    for block in blocks(page):
        code = block.code.replace("\\\n", "").replace("python -m jaxtrain.main", "jaxtrain train")
        for words in re.findall(r"(?m)^\s*jaxtrain (.*)", code) if block.language == "sh" else ():
            assert commands.parse(shlex.split(words, comments=True)).run


@each_page
def test_every_setting_exists(page):
    """Those of groups, that is. A key without a dot could also be an original's, or a user's."""
    keys = {key for task in list_tasks() for key, _ in find_task(task).Settings.walk()}
    groups = "data|optimizer|finetune|degradations|tile|mix|eco|loss"
    named = re.findall(rf"(?:`|--config\.|--noconfig\.)((?:{groups})\.[\w.]*\w)", page.read_text())
    files = {"data.npz"}
    assert not [n for n in set(named) - files if not any(f"{k}.".startswith(f"{n}.") for k in keys)]


@each_page
def test_no_private_name_is_offered(page):
    names = set(re.findall(r"(?<![\w/#-])jaxtrain[./](\w+)", page.read_text()))
    assert names <= {*jaxtrain.__all__, "main"}


@each_page
def test_every_file_that_is_named_exists(page):
    text = page.read_text()
    paths = re.findall(r"(?<![\w/])(?:configs|scripts|tests)/[a-z_/]+(?:\.\w+)?(?![\w*])", text)
    assert not [path for path in paths if not (ROOT / path).exists()]
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert not [link for link in links if not (page.parent / link).exists()]
