"""Mixed precision, workers and pinned transfers, on CUDA where there is one."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from detr_d2 import Predictor
from detr_d2.data.scenes import write_scenes
from detr_d2.device import choose_device, choose_dtype
from detr_d2.engine.launch import Cluster, launch
from detr_d2.errors import UserError
from detr_d2.files import read_json
from tests.tiny import SIMCLR, TINY, finish, run, sample, saved, start, step_trainer, tiny_config

DEVICE = choose_device("auto")
NATIVE = {"MODEL.DEVICE": DEVICE, "SOLVER.AMP.ENABLED": True, "DATALOADER.NUM_WORKERS": 2}


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_both_stages_then_resume_then_prediction(scenes, tmp_path, precision):
    native = NATIVE | {"SOLVER.AMP.PRECISION": precision}
    run(
        "pretrain",
        "--config-file",
        "simclr_r50",
        "--images",
        scenes,
        SIMCLR,
        native,
        OUTPUT_DIR=tmp_path / "a",
    )
    settings = (
        TINY | native | {"MODEL.WEIGHTS": tmp_path / "a/backbone.pth", "MODEL.PANOPTIC_ON": True}
    )
    for steps in (2, 4):
        run(
            "train",
            "--resume",
            "--data",
            scenes,
            settings,
            {"SOLVER.MAX_ITER": steps},
            OUTPUT_DIR=tmp_path / "b",
        )
    assert "PQ" in read_json(tmp_path / "b/results.json")["panoptic_seg"]
    scores = [
        Predictor(tmp_path / "b/model_final.pth", threshold=0, device=device)(
            min(scenes.glob("val/*.jpg"))
        )["instances"].scores.cpu()
        for device in (DEVICE, "cpu")
    ]
    torch.testing.assert_close(*scores, atol=0.02, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="other tests do all this on the CPU")
@pytest.mark.parametrize(
    "variant",
    [{"MODEL.MASK_ON": True}, {"MODEL.TEACHER.KEEP": True}, {"INPUT.TILES.SIDE": 48}],
    ids=["masks", "teacher kept", "tiles"],
)
def test_the_whole_loop(scenes, trained, teacher, tmp_path, variant):
    photos, negatives = tmp_path / "photos", tmp_path / "negatives"
    write_scenes(photos, 8, seed=3, size=(64, 96), labels=False)
    negatives.mkdir()
    for seed in range(4):
        noise = np.random.default_rng(seed).integers(256, size=(64, 96, 3), dtype=np.uint8)
        Image.fromarray(noise).save(negatives / f"{seed}.png")
    distilled = SIMCLR | teacher | NATIVE | {"MODEL.WEIGHTS": trained("boxes") / "model_final.pth"}
    run("pretrain", "--images", photos, distilled, OUTPUT_DIR=tmp_path / "a")

    settings = TINY | teacher | NATIVE | variant | {"MODEL.WEIGHTS": tmp_path / "a/backbone.pth"}
    settings |= {"SELF_TRAINING.START": 0.3, "SELF_TRAINING.THRESHOLD": 0}
    more = "--unlabeled", photos, "--negatives", negatives
    run("train", "--data", scenes, *more, settings, OUTPUT_DIR=tmp_path / "b")
    model = "--weights", tmp_path / "b/model_best.pth"
    run("predict", *model, "--input", photos, "--output", tmp_path / "c", "--format", "coco")
    assert len(read_json(tmp_path / "c/annotations.json")["images"]) == 8
    chosen = "--input", photos, "--count", 3, "--teacher", teacher["MODEL.TEACHER.WEIGHTS"]
    run("select", *model, *chosen, "--format", "yolo", "--output", tmp_path / "d")
    assert len(list(tmp_path.glob("d/**/scene*.txt"))) == 3


def test_compiled_training_keeps_its_losses_and_compiles_nothing_for_a_new_size(monkeypatch):
    if DEVICE == "cpu":  # generating code takes a minute there, and a C++ compiler
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    cfg = tiny_config({"MODEL.DEVICE": DEVICE, "MODEL.COMPILE": True, "MODEL.DETR.DROPOUT": 0})
    trainer = step_trainer(cfg, None)

    def loss(samples, stance):
        with torch.compiler.set_stance(stance):
            return trainer.compute_gradients(samples)[0]["total_loss"]

    first, *later = (
        [sample(height, width, 2), sample(height - 9, width, 1)]
        for height, width in [(96, 160), (65, 99), (130, 67)]
    )
    with pytest.raises(RuntimeError, match="recompile"):
        loss(first, "fail_on_recompile")
    loss(first, "default")
    for samples in later:
        torch.testing.assert_close(
            loss(samples, "fail_on_recompile"), loss(samples, "force_eager"), rtol=1e-3, atol=0
        )


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
def test_a_step_waits_for_the_gpu_only_to_match(recwarn):
    cfg = tiny_config(NATIVE | {"MODEL.MASK_ON": True, "SOLVER.EMA_DECAY": 0.9})

    def batches():
        for step in range(cfg.SOLVER.MAX_ITER):
            torch.cuda.set_sync_debug_mode("warn" if step == 2 else "default")
            yield [sample(64, 96, 3), sample(70, 80, 0)]

    step_trainer(cfg, batches()).train(0, cfg.SOLVER.MAX_ITER)
    waits = [w.filename for w in recwarn if "called a synchronizing" in str(w.message)]
    assert len(waits) == 1 and waits[0].endswith("matcher.py")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(scenes, tmp_path):
    command = [
        "pretrain/simclr.py",
        "--config-file",
        "simclr_r50",
        "--images",
        scenes,
        "--num-gpus",
        2,
    ]
    finish(start(*command, SIMCLR, NATIVE, OUTPUT_DIR=tmp_path))
    assert all(
        tensor.isfinite().all() for tensor in saved(tmp_path / "backbone.pth")["model"].values()
    )


def mock_gpus(monkeypatch, capabilities, cuda_version="13.2"):
    """A machine with an NVIDIA GPU, of which PyTorch sees those of these compute capabilities."""
    monkeypatch.setattr("detr_d2.device.has_nvidia_gpu", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index or 0])
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "compute_120"])


@pytest.mark.parametrize(
    ("capabilities", "cuda_version", "cause"),
    [
        ([], None, "built without CUDA"),
        ([], "13.2", "cannot start CUDA 13.2.*update the driver"),
        ([(6, 1)], "13.2", "no kernels for its sm_61"),
        ([(8, 0)], "13.2", "no kernels for its sm_80"),
        ([(9, 0)], "13.2", "no kernels for its sm_90"),
    ],
)
def test_an_unusable_gpu_is_reported(monkeypatch, capabilities, cuda_version, cause):
    mock_gpus(monkeypatch, capabilities, cuda_version)
    with pytest.warns(RuntimeWarning, match=cause):
        assert choose_device("auto") == "cpu"
    with pytest.raises(UserError, match=cause):
        choose_device("cuda")


@pytest.mark.filterwarnings("error")
def test_a_usable_or_hidden_gpu_is_not_reported(monkeypatch):
    mock_gpus(monkeypatch, [(8, 9), (6, 1), (13, 0)])
    assert [choose_device(name) for name in ("auto", "cuda:2")] == ["cuda", "cuda:2"]
    with pytest.raises(UserError, match="sm_61"):
        choose_device("cuda:1")
    mock_gpus(monkeypatch, [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto") == "cpu"


def test_the_precision_follows_the_chosen_gpu(monkeypatch):
    selected = [0]

    @contextmanager
    def select_gpu(index):
        selected.append(index)
        yield
        selected.pop()

    monkeypatch.setattr(torch.cuda, "device", select_gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: selected[-1])
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: selected[-1] == 0)
    dtypes = [choose_dtype("auto", torch.device(name)) for name in ("cuda", "cuda:0", "cuda:1")]
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float16]


def test_a_card_must_exist_and_takes_one_process(monkeypatch):
    mock_gpus(monkeypatch, [(8, 6)] * 2)
    assert choose_device("cuda:1") == "cuda:1"
    for name, message in [("cuda:2", "cuda:0 to 1"), ("cuda:x", "Unknown device")]:
        with pytest.raises(UserError, match=message):
            choose_device(name)
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        launch(print, Cluster(processes=2), "cuda:1")
