"""The keys of an `args.yaml` that have no counterpart here."""

from typing import Any

ANOTHER_OBJECTIVE = "bce_loss", "jsd_loss", "aug_splits", "kd_model_name", "naflex_loader"
"""With one of these on, a run here would learn something else. So it is refused."""

_LACKING = """
    vflip color_jitter_prob grayscale_prob gaussian_blur_prob resplit cutmix_minmax mixup_off_epoch
    head_init_scale head_init_bias layer_decay_no_opt_scale lr_noise split_bn
    model_dtype start_epoch tta input_img_mode recovery_interval save_images
    wandb_tags wandb_resume_id
"""
UNMET: dict[str, Any] = dict.fromkeys(_LACKING.split()) | {
    "train_crop_mode": "rrc",
    "mixup_switch_prob": 0.5,
    "mixup_mode": "batch",
    "lr_cycle_mul": 1,
    "lr_cycle_limit": 1,
    "lr_k_decay": 1,
}
"""These are named in a warning if they are on, and do not have the value that is given here."""

_HOW_PYTORCH_RUNS = """
    channels_last torchscript torchcompile torchcompile_mode aot_autograd fuser fast_norm device
    device_modules local_rank amp_impl no_ddp_bb synchronize_step sync_bn dist_bn workers
    worker_seeding pin_mem no_prefetcher use_multi_epochs_loader model_ema_force_cpu
    dataset_download dataset_trust_remote_code config
"""
_DETAILS = """
    lr_noise_pct lr_noise_std lr_cycle_decay patience_epochs bce_sum bce_target_thresh
    bce_pos_weight naflex_train_seq_lens naflex_max_seq_len naflex_patch_sizes
    naflex_patch_size_probs naflex_loss_scale kd_distill_type kd_loss_type kd_temperature
    kd_student_feature_dim kd_teacher_feature_dim kd_token_distill_type distill_loss_weight
    task_loss_weight
"""
IDLE = (_HOW_PYTORCH_RUNS + _DETAILS).split()
"""These need no warning. The details belong to features that are named whenever they are on."""
