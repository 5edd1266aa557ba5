"""Real processes: killed, interrupted, resumed, and run side by side."""

import os
import signal
import socket
import time

import pytest
import torch

from detr_d2.data.scenes import write_scenes
from tests.tiny import SIMCLR, TINY, finish, run, saved, start

TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stage(name, scenes):
    """The command, and the file that it ends with."""
    if name == "simclr":
        images = ["--images", scenes / "train"]
        return [
            "pretrain/simclr.py",
            "--config-file",
            "simclr_r50",
            *images,
            SIMCLR,
        ], "backbone.pth"
    return ["train_net.py", "--data", scenes, TINY], "model_final.pth"


def wait_for(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()[0]
        time.sleep(0.001)


@pytest.mark.parametrize("name", ["detr", "simclr"])
def test_resume_after_kill_and_signals_ends_with_the_same_weights(name, scenes, tmp_path):
    command, result = stage(name, scenes)
    command += [{"SOLVER.MAX_ITER": 40, "SOLVER.CHECKPOINT_PERIOD": 3, "SOLVER.EMA_DECAY": 0.9}]
    if name == "detr":
        command += ["--config-file", "detr_r50_all_tricks"]
        command += [
            {"MODEL.DETR.DROPOUT": 0.1, "TEST.EVAL_PERIOD": 7, "SOLVER.LOSS_WATCH.WINDOW": 2}
        ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    finish(start(*command, OUTPUT_DIR=whole))

    command += ["--resume", {"DATALOADER.NUM_WORKERS": 2, "OUTPUT_DIR": broken}]
    process = start(*command)
    wait_for(
        process, lambda: list(broken.glob("model_0*")) and list(broken.glob(".partial-model_0*"))
    )
    os.killpg(process.pid, signal.SIGKILL)  # in the middle of a save
    finish(process, -signal.SIGKILL)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        latest, process = max(broken.glob("model_0*")), start(*command)
        wait_for(process, lambda latest=latest: max(broken.glob("model_0*")) > latest)
        os.killpg(process.pid, number)
        assert "Continue with --resume" in finish(process, 128 + number)
        assert len(list(broken.glob("model_0*"))) == 2
    finish(start(*command))

    assert (
        {p.name for p in broken.glob("*.pth")} == {p.name for p in whole.glob("*.pth")} >= {result}
    )
    for path in whole.glob("*.pth"):
        torch.testing.assert_close(
            saved(broken / path.name)["model"], saved(path)["model"], atol=0, rtol=0
        )
    hooks = [
        saved(folder / "model_0000039.pth")["training"].get("hooks") for folder in (whole, broken)
    ]
    assert hooks[0] == hooks[1]


def gradients(folder):
    """After one step, SGD's momentum is the gradient."""
    moments = saved(folder / "model_0000000.pth")["training"]["optimizer"]["moments"]
    return torch.cat([entry["momentum_buffer"].flatten() for entry in moments.values()])


ONE_STEP = {"SOLVER.MAX_ITER": 1, "SOLVER.OPTIMIZER": "SGD", "SOLVER.CLIP_GRADIENTS.ENABLED": False}


def test_two_detr_ranks_equal_one_process_when_one_rank_has_no_objects(tmp_path):
    import json

    for split, count in [("train", 4), ("val", 5)]:
        write_scenes(tmp_path / "data" / split, count, seed=count, size=(64, 96))
    labels = tmp_path / "data/train/annotations.json"
    content = json.loads(labels.read_text())
    content["annotations"] = [item for item in content["annotations"] if item["image_id"] == 1]
    labels.write_text(json.dumps(content))
    command = [*stage("detr", tmp_path / "data")[0], ONE_STEP]
    command += [{"MODEL.MASK_ON": True, "TEST.IMS_PER_BATCH": 1, "SOLVER.BASE_LR": 0}]

    finish(start(*command, OUTPUT_DIR=tmp_path / "one"))
    finish(
        start(*command, "--num-gpus", 2, {"SOLVER.ACCUMULATE": 2}, OUTPUT_DIR=tmp_path / "spawned")
    )
    url = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{free_port()}"]
    for machine in [
        start(*command, *url, "--machine-rank", n, OUTPUT_DIR=tmp_path / "machines") for n in (0, 1)
    ]:
        finish(machine)
    expected = gradients(tmp_path / "one")
    found = json.loads((tmp_path / "one/inference/coco_instances_results.json").read_text())
    for name in ("spawned", "machines"):
        assert (gradients(tmp_path / name) - expected).norm() < 1e-3 * expected.norm()
        sharded = json.loads(
            (tmp_path / name / "inference/coco_instances_results.json").read_text()
        )
        assert [item["image_id"] for item in sharded] == [item["image_id"] for item in found]
        assert [item["score"] for item in sharded] == pytest.approx(
            [item["score"] for item in found], abs=1e-4
        )


def test_two_simclr_ranks_under_torchrun_equal_one_process(tmp_path, monkeypatch):
    write_scenes((scenes := tmp_path / "data") / "train", 12, seed=1, size=(64, 96))
    # Fifty random layers of batch norm would blow rounding errors up beyond comparison.
    shallow = {
        "MODEL.RESNETS.DEPTH": 18,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
        "SIMCLR.INPUT_SIZE": 64,
    }
    command = [*stage("simclr", scenes)[0], ONE_STEP, shallow]
    # The CPU's channels-last batch norm is itself 1% off fp64's gradients; the plain one is not.
    norm = torch.nn.functional.batch_norm
    monkeypatch.setattr(
        "torch.nn.functional.batch_norm", lambda x, *a, **k: norm(x.contiguous(), *a, **k)
    )
    run("pretrain", *command[1:], OUTPUT_DIR=tmp_path / "one")
    finish(start(*TORCHRUN, "--master-port", free_port(), *command, OUTPUT_DIR=tmp_path / "two"))
    expected = gradients(tmp_path / "one")
    assert (gradients(tmp_path / "two") - expected).norm() < 1e-3 * expected.norm()


def test_a_mistake_on_several_ranks_is_a_message_and_status_2(scenes, tmp_path):
    command = [*stage("detr", scenes)[0], {"MODEL.DETR.NUM_CLASSES": 9}]
    assert "3 classes" in finish(start(*command, "--num-gpus", 2, OUTPUT_DIR=tmp_path), 2)


def test_ranks_have_a_local_group_and_our_timeout_on_the_host_group(tmp_path):
    (tmp_path / "job.py").write_text("""
import torch
from detectron2.utils import comm
from detr_d2.engine import launch

def report_groups():
    options = comm._get_global_gloo_group()._get_backend(torch.device("cpu")).options
    local = comm.all_gather((comm.get_local_rank(), comm.get_local_size()))
    print(local, options._timeout)

def join(rank, url):  # one machine of two processes, and one of one
    launch._join(report_groups, "cpu", url, rank % 2, rank, 3)

if __name__ == "__main__":
    url = f"file://{__file__}.store"
    torch.multiprocessing.start_processes(join, (url,), 3, start_method="fork")
""")
    assert finish(start(tmp_path / "job.py")).count("[(0, 2), (1, 2), (0, 1)] 1:00:00") == 3


def test_help_imports_nothing_heavy_and_a_missing_detectron2_is_explained():
    code = "import sys; from detr_d2.cli.main import main; assert 'torch' not in sys.modules; "
    code += "sys.modules['detectron2'] = None; main(['demo'])"
    assert "detr-d2 install-detectron2" in finish(start("-c", code), 2)


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("pass", 0, ""),
        ("raise Interrupted(15)", 143, ""),
        ("raise OSError('The disk is full.')", 2, "The disk is full."),
    ],
)
def test_ranks_keep_their_status_and_output_through_a_fatal_teardown(
    ending, status, said, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "job.py").write_text(f"""
import atexit, os
from detectron2.utils import comm
from tqdm import tqdm
from detr_d2.engine.launch import Cluster, launch
from detr_d2.errors import Interrupted

def job():
    atexit.register(os.abort)  # what gloo's threads do now and then
    tqdm(disable=True)
    print("ranks", comm.all_gather(comm.get_rank()))
    {ending}

if __name__ == "__main__":
    launch(job, Cluster(processes=2), "cpu")
""")
    output = finish(start(tmp_path / "job.py"), status)
    assert output.count("ranks [0, 1]") == 2 and said in output and "Warning" not in output
