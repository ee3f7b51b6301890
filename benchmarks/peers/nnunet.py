"""nnU-Net v2 with its own planner, loader, loss and predictor, fitted to a budget of minutes."""

import json
import os
import time

import torch
from interface import DATASET, DEVICE, cpu_bf16, parser, require_finite, shares_spent

arguments = parser(__doc__)
arguments.add_argument("--configuration", default="3d_fullres", choices=("2d", "3d_fullres"))
arguments.add_argument("--gigabytes", type=float, help="the planner's memory target, which sizes patch and network")
arguments.add_argument("--patch", type=int, nargs="+")
arguments.add_argument("--batch", type=int)
arguments.add_argument("--mirror", action="store_true", help="in training and at test time; not for paired organs")
options = arguments.parse_args()

os.environ |= {f"nnUNet_{part}": str(options.folder / part) for part in ("raw", "preprocessed", "results")}


def train() -> None:
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    threads = torch.get_num_threads()
    planning.extract_fingerprint_dataset(1, num_processes=threads, verbose=False)
    plans, name = planning.plan_experiment_dataset(1, gpu_memory_target_in_gb=options.gigabytes)
    chosen = plans["configurations"][options.configuration]
    chosen["batch_size"] = options.batch or chosen["batch_size"]
    chosen["patch_size"] = options.patch or chosen["patch_size"]
    (options.folder / "preprocessed" / DATASET / f"{name}.json").write_text(json.dumps(plans))
    planning.preprocess_dataset(1, name, [options.configuration], [threads])

    if DEVICE.type == "cpu":
        os.environ.update(nnUNet_n_proc_DA="0")  # Augmenting workers would only take cores from the network.
    kind = "nnUNetTrainer" if options.mirror else "nnUNetTrainerNoMirroring"
    trainer = get_trainer_from_args(DATASET, options.configuration, "all", kind, device=DEVICE)
    trainer.on_train_start()
    torch.set_num_threads(threads)
    trainer.network.train()
    if DEVICE.type == "cuda":
        trainer.train_step(next(trainer.dataloader_train))  # It compiles the network, off the clock.
    ends = []
    for spent in shares_spent(options.minutes):
        trainer.lr_scheduler.step(spent * trainer.num_epochs)
        with cpu_bf16():
            trainer.train_step(next(trainer.dataloader_train))
        ends.append(time.monotonic())
    require_finite(trainer.network)
    trainer.on_train_end()
    later = ends[len(ends) // 2 :]  # by when the loader's head start is used up
    speed = (len(later) - 1) * trainer.batch_size / (later[-1] - later[0])
    facts = {"iterations": len(ends), "batch": trainer.batch_size, "patch": chosen["patch_size"], "per_second": speed}
    (options.folder / "training.json").write_text(json.dumps(facts))


def predict() -> None:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=DEVICE, allow_tqdm=False)  # It mirrors only as its trainer did.
    (model,) = (options.folder / "results" / DATASET).iterdir()
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    with cpu_bf16():
        predictor.predict_from_files_sequential(*map(str, options.predict))


if __name__ == "__main__":
    predict() if options.predict else train()
