"""`--config=job.yaml`, in the keys of the TopoMoE original."""

from pathlib import Path

import jax
import pytest

import jaxtrain
from jaxtrain.config.tasks import create_task

JOB = """\
model: topomoe_tiny_3s_patch16_128
name: 2024-05-01
desc:\N{NO-BREAK SPACE}Café
num_experts: [1, 2, 4]
num_heads: null
wiring_lambd: 2e-2
dataset: folder/flowers
data_dir: /data/flowers
scale: [0.2, 1.0]
epoch_repeats: 0
batch_size: 6
grad_accum_steps: 2
lr: 1e-3
decay_lr: false
amp: true
amp_dtype: bfloat16
log_interval: 7
"""


def settings(text=JOB, encoding="utf-8", **overrides):
    Path("job.yaml").write_bytes(text.encode(encoding))
    return create_task(jaxtrain.load_config("job.yaml", overrides).to_dict()).settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_is_translated(encoding, capsys):
    job = settings(JOB.replace("\n", "\r\n"), encoding)
    assert job.model.given == {"num_experts": (1, 2, 4), "wiring_lambd": 0.02}
    assert (job.data.source, job.data.val_split) == ("/data/flowers", "validation")
    assert (job.data.scale, job.data.epoch_repeats) == ((0.2, 1), 1)
    assert (job.optimizer.lr, job.optimizer.schedule) == (1e-3, "constant")
    assert (job.precision, job.log_every, job.name, job.desc) == (
        "bfloat16",
        7,
        "2024-05-01",
        "Café",
    )
    assert not capsys.readouterr().err


def test_its_batch_size_is_per_device_and_ours_is_global():
    job = settings()
    assert (job.batch_size, job.accum_steps) == (6 * 2 * jax.device_count(), 2)
    assert job.to_json()["device_batch_size"] is None  # so a stored run means the same anywhere
    assert settings(batch_size="16").batch_size == 16


def test_overrides_take_our_keys_and_the_originals():
    job = settings(**{"optimizer.beta1": "0.8", "lr": "5e-4", "scale": "0.3,0.9", "steps": "3"})
    assert (job.optimizer.beta1, job.optimizer.lr, job.data.scale) == (0.8, 5e-4, (0.3, 0.9))
    assert job.steps == 3


def test_the_originals_defaults_are_the_imagenet100_recipe():
    recipe = create_task(jaxtrain.load_config("configs/topomoe.py:imagenet100").to_dict()).settings
    assert settings("epochs: 100", batch_size=256).decisive() == recipe.decisive()


def test_keys_without_meaning_are_named(capsys):
    settings(JOB + "compile: true\nin_memory: true\n")
    note = capsys.readouterr().err
    assert "compile (" in note and "in_memory (" in note and "cuda" not in note


def test_a_job_on_shards_reads_its_data_dir():
    data = settings("dataset: wds/imagenet\ndata_dir: shards\ntrain_num_samples: 900").data
    assert (data.source, data.train_samples) == (str(Path("shards").resolve()), 900)


def test_a_streams_counts_set_its_length(capsys):
    counts = "train_num_samples: 900\nval_num_samples: 50\n"
    data = settings(counts + "dataset: hfids/owner/name").data
    assert (data.train_samples, data.val_samples, capsys.readouterr().err) == (900, 50, "")
    assert settings(JOB + counts).data.train_samples is None
    assert "train_num_samples (" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("model: vision_transformer_tiny_patch16_128\nepochs: 5", "older columnformers.train"),
        (JOB + "attn_mode: untied\ncrop_min_scale: 0.3", "older columnformers.train"),
        ("model_type: SRModel\nscale: 4\nnetwork_g: {type: EDSR}", "BasicSR"),
        (JOB + "".join(f"other_{n}: 1\n" for n in range(8)), "other_2 and 5 more"),
        (JOB + "zzz: 1", "Unknown key 'zzz'. Correct it, or remove it."),
        ("task: classification\nzzz: 1", "Unknown key 'zzz'. Correct it, or remove it."),
    ],
    ids=["model", "keys", "basicsr", "many", "one", "ours"],
)
def test_a_file_of_another_kind_gets_one_short_message(text, kind):
    with pytest.raises(jaxtrain.UsageError, match=kind) as error:
        settings(text)
    assert len(str(error.value)) < 200 and "\n" not in str(error.value)


def test_a_checkpoint_starts_the_weights(capsys):
    job = settings(JOB + "checkpoint: old.pt\nrestart: true\nstrict_load: false\n")
    assert (job.init_from, job.finetune.partial, capsys.readouterr().err) == ("old.pt", True, "")
    assert not job.init_resumes
    assert settings(JOB + "checkpoint: old.pt\n").init_resumes


def test_figures_are_chosen_by_a_file_of_their_own():
    Path("figures.yaml").write_text("pool_maps: {}\n")
    assert settings(JOB + "figures_cfg: figures.yaml").figures == ("pool_maps",)
    assert settings(JOB + "save_figures: false").figures == ()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (JOB + "weight_decy: 0.1", "Unknown key 'weight_decy'. Did you mean 'weight_decay'"),
        (JOB + "lr: 0.1", "line 18: 'lr' is set a second time"),
        (JOB + "hflip: often", "'hflip' cannot be 'often'"),
        (JOB + "ratio: [1,", "line 18"),
        (JOB + "seed: !!python/object/apply:os.getpid []", "line 18"),
        ("{solver: 1, trainer: 2, tester: 3}", "not an option file that jaxtrain knows"),
        ("- lr", "holds no options"),
        ("# nothing", "holds no options"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_mistake_names_the_file_and_the_cause(text, cause):
    with pytest.raises(jaxtrain.UsageError, match=r"job\.yaml") as error:
        settings(text)
    assert cause in str(error.value)
