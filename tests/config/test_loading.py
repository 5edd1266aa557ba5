import pytest

from detr_d2 import UserError
from detr_d2.config.constraints import check_config
from detr_d2.config.layers import RECIPES, SHIPPED
from detr_d2.config.loading import load_config, lookup
from detr_d2.recipe.schedule import plan_length
from tests.tiny import refusal


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_are_valid_and_load_in_plain_detectron2(path):
    from detectron2.config import get_cfg

    from detr_d2 import add_detr_config

    cfg = get_cfg()
    add_detr_config(cfg)
    cfg.merge_from_file(str(path))
    assert cfg.SOLVER.BASE_LR == load_config(path.stem).SOLVER.BASE_LR
    assert path.stem in RECIPES


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-4", 1e-4),
        ("SOLVER.MAX_ITER", "1e3", 1000),
        ("DATASETS.TRAIN", "my data/train.json", ("my data/train.json",)),
        ("DATASETS.TRAIN", "('a', 'b')", ("a", "b")),
        ("INPUT.MIN_SIZE_TRAIN", "240", (240,)),
        ("MODEL.PIXEL_STD", "1,2,3", [1, 2, 3]),
        ("MODEL.MASK_ON", "true", True),
        ("OUTPUT_DIR", "2024", "2024"),
    ],
)
def test_overrides_are_read_as_people_type_them(key, text, value):
    assert lookup(load_config("detr_r50", {key: text}), key) == value


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"SOLVER.MAX_ITERS": "5"}, "Did you mean SOLVER.MAX_ITER"),
        ({"SOLVER.MAX_ITER": "many"}, "takes a value like"),
        ({"SOLVER.MAX_ITER": "1.5"}, "takes a value like"),
        ({"SOLVER.REFERENCE_WORLD_SIZE": "8"}, "REFERENCE_WORLD_SIZE"),
        ({"INPUT.NOISE.PROB": "2"}, "from 0 to 1"),
        ({"MODEL.RESNETS.NORM": "bn"}, "FrozenBN or BN"),
        ({"SOLVER.ITER_RANGE": "300"}, "fewest, most"),
        ({"SOLVER.PATIENCE": "-1"}, "at least 0"),
        ({"MODEL.DETR.NHEADS": "7"}, "NHEADS"),
    ],
)
def test_bad_values_are_named(overrides, cause):
    with pytest.raises(UserError, match=cause):
        check_config(load_config("detr_r50", overrides))


def test_a_flag_after_the_overrides_is_a_flag(capsys, tmp_path):
    message = refusal(capsys, "train", {"OUTPUT_DIR": tmp_path}, "--data", "nowhere", "SEED", 1)
    assert "There is no nowhere" in message


def test_a_config_runs_no_code_but_retinanets_anchors_are_read(tmp_path):
    sizes = load_config("COCO-Detection/retinanet_R_50_FPN_1x").MODEL.ANCHOR_GENERATOR.SIZES
    assert sizes[1] == pytest.approx([64, 80.635, 101.594], abs=1e-3)
    mark, path = tmp_path / "mark", tmp_path / "config.yaml"
    path.write_text(f"SEED: !!python/object/apply:eval [\"open('{mark}', 'w')\"]")
    with pytest.raises(UserError, match="not run"):
        load_config(str(path))
    assert not mark.exists()


def test_the_wrappers_keys_keep_their_meaning(tmp_path):
    path = tmp_path / "wrapper.yaml"
    path.write_text(
        "MODEL: {META_ARCHITECTURE: Detr, MASK_ON: True, MASK_THRESHOLD: 0.5,"
        " DETR: {NUM_CLASSES: 5,"
        " FROZEN_WEIGHTS: '', GIOU_WEIGHT: 3.0, NUM_OBJECT_QUERIES: 7,"
        " ENC_LAYERS: 1, DEC_LAYERS: 1},"
        " RESNETS: {OUT_FEATURES: [res2, res3, res4, res5]}}\nVERSION: 2\n"
        "SOLVER:\n  STEPS: (100,)\n  OPTIMIZER: ADAMW\n  CLIP_GRADIENTS: {CLIP_TYPE: full_model}"
    )
    from detectron2.modeling import build_model

    from detr_d2 import add_detr_config  # noqa: F401 (registers Detr)

    model = build_model(load_config(path))
    assert (model.network.class_embed.out_features, model.weights.giou) == (6, 3.0)
    assert model.network.query_embed.num_embeddings == 7


def test_warm_up_and_decay_follow_the_length():
    stock = load_config("COCO-Detection/faster_rcnn_R_50_FPN_1x", {"SOLVER.MAX_ITER": 900})
    plan_length(stock, 100)
    assert (stock.SOLVER.STEPS, stock.SOLVER.WARMUP_ITERS) == ((600, 800), 90)
    lengths = []
    for images in (10, 4000):
        cfg = load_config("detr_r50_finetune")
        plan_length(cfg, images)
        lengths.append(cfg.SOLVER.MAX_ITER)
        assert 0 < cfg.SOLVER.WARMUP_ITERS <= cfg.SOLVER.MAX_ITER / 10
    assert lengths == [cfg.SOLVER.ITER_RANGE[0], 1000 * cfg.SOLVER.EPOCHS]
