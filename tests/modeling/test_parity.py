"""transformers' DETR is the oracle."""

import copy

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.loss.loss_for_object_detection import HungarianMatcher

from detr_d2 import Predictor
from detr_d2.checkpoint.loading import load_weights
from detr_d2.checkpoint.weights import read_weights
from detr_d2.config.loading import load_config
from detr_d2.modeling.batch import StepTotals, pad_images, pad_targets, sample_shape
from detr_d2.modeling.build import build_model
from detr_d2.recipe.from_weights import adopt_for_inference
from tests.tiny import sample

CPU = torch.device("cpu")
CLOSE = {"atol": 0, "rtol": 1e-4}
PUBLISHED = "facebook/detr-resnet-50"


def make_pair(folder, kind=transformers.DetrForSegmentation, **options):
    backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = transformers.DetrConfig(
        backbone_config=backbone,
        num_labels=3,
        num_queries=8,
        d_model=128,
        encoder_layers=2,
        decoder_layers=3,
        encoder_ffn_dim=64,
        decoder_ffn_dim=64,
        dropout=0.0,
        **options,
    )
    oracle = kind(config).eval()
    with torch.no_grad():  # as initialised, all queries are alike and the norms do nothing
        for name, tensor in oracle.state_dict().items():
            if "backbone" not in name:
                tensor += torch.randn_like(tensor) * (1.0 if "query_pos" in name else 0.05)
            elif name.endswith("running_var"):
                tensor.uniform_(1.5, 2.5)
    oracle.save_pretrained(folder)
    weights = read_weights(str(folder))
    cfg = load_config("base_detr", {"MODEL.DETR.NUM_CLASSES": 3, "MODEL.DETR.DROPOUT": 0})
    cfg.MODEL.DEVICE = "cpu"
    adopt_for_inference(cfg, weights)
    ours = build_model(cfg)
    load_weights(ours, [weights], [], complete=True)
    return ours, oracle


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torch.manual_seed(0)
    return make_pair(tmp_path_factory.mktemp("oracle"))


def ask(oracle, ours, samples):
    totals = StepTotals.of([sample_shape(s) for s in samples])
    images, padding = pad_images(samples, totals.canvas, CPU)
    targets = pad_targets(samples, 3, CPU)
    labels = [
        {"class_labels": c[:n], "boxes": b[:n], "masks": s["instances"].gt_masks.tensor}
        for c, b, n, s in zip(targets.labels, targets.boxes, targets.counts, samples, strict=True)
    ]
    pixels = ours.network.normalize(images).masked_fill(padding[:, None], 0)

    # With `auxiliary_loss`, transformers also feeds each layer's normalised output to the next,
    # which the official model does not. So its loss is applied here to the unchanged layers.
    detector, layers = getattr(oracle, "detr", oracle), []
    hooks = [
        layer.register_forward_hook(lambda _, __, out: layers.append(out))
        for layer in detector.model.decoder.layers
    ]
    expected = oracle(pixel_values=pixels, pixel_mask=(~padding).long())
    for hook in hooks:
        hook.remove()
    if detector is not oracle:
        config = copy.copy(oracle.config)
        config.auxiliary_loss = True
        states = detector.model.decoder.layernorm(torch.stack(layers))
        logits, boxes = (
            detector.class_labels_classifier(states),
            detector.bbox_predictor(states).sigmoid(),
        )
        expected.loss, expected.loss_dict, _ = oracle.loss_function(
            expected.logits,
            labels,
            CPU,
            expected.pred_boxes,
            expected.pred_masks,
            config,
            logits,
            boxes,
        )
    return expected, ours.network(images, padding, True), targets, totals, labels


@pytest.mark.parametrize("counts", [(3, 0, 5), (0, 1, 8), (2, 2, 2)])
@torch.no_grad()
def test_assignments_and_every_loss_term(pair, counts):
    ours, oracle = pair
    samples = [
        sample(*size, n) for size, n in zip([(96, 70), (64, 128), (81, 99)], counts, strict=True)
    ]
    expected, output, targets, totals, labels = ask(oracle, ours, samples)
    torch.testing.assert_close(output.logits[-1], expected.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(output.boxes[-1], expected.pred_boxes, atol=1e-4, rtol=1e-4)

    loss = ours.criterion(output.logits, output.boxes, targets, totals)
    for layer, suffix in enumerate(["_0", "_1", ""]):
        outputs = {"logits": output.logits[layer], "pred_boxes": output.boxes[layer]}
        pairs = HungarianMatcher(1, 5, 2)(outputs, labels)
        assert (
            loss.queries[layer].tolist() == torch.cat([q[t.argsort()] for q, t in pairs]).tolist()
        )
        for name, term in [("ce", loss.classes), ("bbox", loss.l1 / 5), ("giou", loss.giou / 2)]:
            torch.testing.assert_close(
                term[layer], expected.loss_dict[f"loss_{name}{suffix}"], **CLOSE
            )

    images, queries = torch.cartesian_prod(torch.arange(3), torch.arange(8)).T
    masks = ours.network.mask_head(output.masks, images, queries)
    torch.testing.assert_close(masks, expected.pred_masks.flatten(0, 1), atol=1e-3, rtol=1e-3)
    losses = ours.train()(samples)
    for name in ("loss_mask", "loss_dice"):
        torch.testing.assert_close(losses[name], expected.loss_dict[name], **CLOSE)
    torch.testing.assert_close(sum(losses.values()), expected.loss, **CLOSE)


def test_matched_queries_give_the_gradients_of_all_queries(pair):
    ours, oracle = pair
    samples = [sample(96, 70, 3), sample(64, 128, 2)]
    ask(oracle, ours, samples)[0].loss.backward()
    sum(ours.train()(samples).values()).backward()
    for own, theirs in [
        (ours.network.mask_head.convs[0].weight, oracle.mask_head.conv1.conv.weight),
        (ours.network.mask_head.q_proj.weight, oracle.bbox_attention.q_proj.weight),
        (ours.network.input_proj.weight, oracle.detr.model.input_projection.weight),
    ]:
        assert (own.grad - theirs.grad).norm() < 1e-2 * theirs.grad.norm()


@torch.no_grad()
def test_learned_positions(tmp_path):
    kind = transformers.DetrForObjectDetection
    ours, oracle = make_pair(tmp_path, kind, position_embedding_type="learned")
    expected, output, *_ = ask(oracle, ours, [sample(96, 70, 1), sample(64, 128, 1)])
    torch.testing.assert_close(output.logits[-1], expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.hub
@torch.no_grad()
def test_published_weights_on_a_real_photo():
    from matplotlib.cbook import get_sample_data

    photo = np.array(Image.open(get_sample_data("grace_hopper.jpg")))
    predictor = Predictor(f"hf://{PUBLISHED}", size=480, device="cpu")
    image = predictor.prepare(photo)["image"][None]
    output = predictor.model.network(image)
    oracle = transformers.DetrForObjectDetection.from_pretrained(PUBLISHED).eval()
    expected = oracle(pixel_values=predictor.model.network.normalize(image))
    assert (output.logits[-1] - expected.logits).abs().max() < 1e-3
    assert (output.boxes[-1] - expected.pred_boxes).abs().max() < 1e-3
    found = predictor(photo, "RGB")["instances"]
    assert {"person", "tie"} <= {predictor.class_names[index] for index in found.pred_classes}
