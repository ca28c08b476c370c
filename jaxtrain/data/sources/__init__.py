"""Where labelled images come from. The kind of a source is detected, never configured."""

from pathlib import Path

from jaxtrain.data.labelled import Source
from jaxtrain.data.settings import IN_MEMORY, SourceSettings
from jaxtrain.data.sources import (
    celeba,
    chest_xray,
    cifar,
    digits,
    folder,
    huggingface,
    idx,
    npz,
    pack,
    plugin,
    table,
    tfds,
    tiny_imagenet,
    webdataset,
)
from jaxtrain.errors import UsageError
from jaxtrain.plugins import is_plugin

_KINDS = pack, idx, cifar, celeba, chest_xray, tiny_imagenet, npz, tfds, huggingface, webdataset
_ADVICE = {
    (".xls", ".xlsx", ".ods", ".numbers"): "Save the sheet as CSV, and give that file.",
    (".zip", ".gz", ".tgz", ".7z", ".rar"): "Unpack it, and give the folder.",
}


def open_source(settings: SourceSettings, multi_label: bool = False) -> Source:
    name, path = settings.source, Path(settings.source)
    if name == "digits":
        return digits.open_source()
    if name.startswith("tfds/"):
        return tfds.open_named(name.removeprefix("tfds/"), settings)
    if name.startswith("hfds/"):
        return huggingface.open_named(name.removeprefix("hfds/"), settings)
    if is_plugin(name) and not path.is_absolute():
        return plugin.open_named(name, settings)
    if name.startswith(IN_MEMORY):
        return plugin.open_given(name, settings)
    if not name or not path.exists():
        raise UsageError(
            f"'data.source' is '{name}', which is not a folder or a file. Give the path of your "
            "data, tfds/NAME, hfds/OWNER/NAME, module:function or digits."
        )
    for kind in _KINDS:
        if source := kind.detect(path, settings):
            return source
    if path.is_dir():
        return folder.open_source(path, settings, multi_label)
    if path.suffix.lower() in (*table.SUFFIXES, ".txt", ".jsonl"):
        return table.LabelTable(path, settings, multi_label).splits()
    advice = next((text for kinds, text in _ADVICE.items() if path.suffix.lower() in kinds), "")
    raise UsageError(
        f"'{path}' is not a kind of data that jaxtrain can read. "
        + (advice or "Give a folder, or a .csv, .tsv, .jsonl, .npz, .mat or .parquet file.")
    )
