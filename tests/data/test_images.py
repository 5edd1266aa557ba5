import io

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from detr_d2.data import decoding
from detr_d2.data.decoding import turn_upright
from detr_d2.data.images import (
    probe,
    read_image,
    to_rgb,
    walk,
)
from detr_d2.data.pixel_range import common_pixel_range, measure_levels
from detr_d2.data.scenes import draw_scene
from detr_d2.errors import UserError

PHOTO = draw_scene(np.random.default_rng(0), 96, 128)[0]
PHOTO[:4, :4], PHOTO[-4:, -4:] = 0, 255
GREY = PHOTO[:, :, 1]


@pytest.fixture
def tifffile():
    return pytest.importorskip("tifffile")


def deepened(pixels, black, white, dtype):
    values = black + pixels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def as_rgb(pixels):
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


def jpeg(**options):
    buffer = io.BytesIO()
    Image.fromarray(PHOTO).save(buffer, "JPEG", quality=90, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("pixels", [GREY, PHOTO], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("suffix", "black", "white", "dtype"),
    [
        ("png", 51021, 52421, "uint16"),
        ("png", 0, 4095, "uint16"),
        ("pnm", 0, 4095, "uint16"),
        ("tif", 200, 1023, "uint16"),
        ("tif", -1000, 3000, "int16"),
        ("tif", -40.0, -2.5, "float32"),
        ("tif", 0.001, 0.002, "float64"),
    ],
)
def test_deep_images_keep_their_contrast(tmp_path, tifffile, pixels, suffix, black, white, dtype):
    path, values = str(tmp_path / f"a.{suffix}"), deepened(pixels, black, white, dtype)
    cv2.imwrite(path, values[..., ::-1] if values.ndim == 3 else values)  # TIFFs with LZW
    assert probe(path).levels == pytest.approx((black, white))
    assert np.array_equal(read_image(path), as_rgb(pixels))
    halved = read_image(path, (black, 2 * white - black))
    assert np.abs(halved - as_rgb(pixels) / 2).max() <= 1


def test_signed_bytes_do_not_wrap_round(tmp_path, tifffile):
    tifffile.imwrite(tmp_path / "a.tif", deepened(GREY, -128, 127, "int8"))
    assert np.array_equal(read_image(tmp_path / "a.tif"), as_rgb(GREY))


def test_damaged_exif_data_does_not_cost_the_pixels(tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "a.png", exif=b"not EXIF")
    assert np.array_equal(read_image(tmp_path / "a.png"), PHOTO)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_with_an_odd_exif_tag_is_turned(tmp_path, orientation):
    exif = Image.Exif()
    exif[274], exif[305] = orientation, "camera"
    sound = jpeg(exif=exif)
    # Software becomes XResolution, which must be a number.
    (tmp_path / "a.jpg").write_bytes(sound.replace(b"\x01\x31\0\2", b"\x01\x1a\0\2", 1))
    assert (tmp_path / "a.jpg").read_bytes() != sound
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(sound)))
    assert np.array_equal(read_image(tmp_path / "a.jpg"), upright)
    assert np.array_equal(decoding.upright_image(Image.open(tmp_path / "a.jpg")), upright)


def test_a_range_of_zeros_is_the_mapping_of_format_1(tmp_path):
    values = deepened(PHOTO, 0, 40000, "uint16")
    cv2.imwrite(str(tmp_path / "colour.png"), values[:, :, ::-1])
    cv2.imwrite(str(tmp_path / "grey.png"), values[:, :, 0])
    assert np.array_equal(read_image(tmp_path / "colour.png", (0, 0)), values >> 8)
    assert np.array_equal(
        read_image(tmp_path / "grey.png", (0, 0))[:, :, 0], (values[:, :, 0] / 257).round()
    )
    floats = np.array([[-3, np.nan, 0.2, 1]], np.float32)
    assert to_rgb(floats, (0, 0))[0, :, 0].tolist() == [0, 0, 51, 255]
    assert to_rgb(floats * 510, (0, 0))[0, :, 0].tolist() == [0, 0, 51, 255]


def test_8_bits_are_never_changed(tmp_path):
    Image.fromarray(PHOTO // 8).save(tmp_path / "a.png")
    assert probe(str(tmp_path / "a.png")).levels is None
    for pixel_range in ((), (0, 0), (5, 20)):
        assert np.array_equal(read_image(tmp_path / "a.png", pixel_range), PHOTO // 8)


@pytest.mark.parametrize("no_data", [np.nan, np.inf, 0, 65535, -9999, -3.4e38])
def test_levels_ignore_hot_pixels_and_no_data_but_not_small_objects(no_data):
    values = np.full((300, 400), 7600, np.float32)
    values[100:104, 100:104], values[200, 200], values[:, 300:] = 7900, 16000, no_data
    assert measure_levels(values) == (7600, 7900)


def test_the_common_range_covers_drift_but_not_blank_frames_or_strays():
    drifting = [(7000 + 50 * step, 7400 + 50 * step) for step in range(11)]
    assert common_pixel_range([*drifting, (0, 0), (3, 65000)]) == (7000, 7900)
    assert common_pixel_range([]) == common_pixel_range([(0, 0)]) == ()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["grey", "colour", "deep", "planes", "lzw"])
def test_rotated_tiffs(tmp_path, tifffile, orientation, kind):
    path, pixels = str(tmp_path / "a.tif"), GREY if kind in ("grey", "lzw") else PHOTO
    values = pixels if kind in ("grey", "colour") else deepened(pixels, 0, 4095, "uint16")
    if kind in ("deep", "planes"):
        values = np.moveaxis(values, 2, 0) if kind == "planes" else values
        tifffile.imwrite(path, values, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    else:
        compression = "tiff_lzw" if kind == "lzw" else "raw"
        Image.fromarray(values).save(path, tiffinfo={274: orientation}, compression=compression)
    expected, info = as_rgb(turn_upright(pixels, orientation)), probe(path)
    assert np.array_equal(read_image(path), expected)
    assert (info.stored, info.upright) == ((128, 96), expected.shape[1::-1])


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_fourth_tiff_band_is_alpha_only_if_it_looks_so(tmp_path, tifffile, scale):
    path, alpha = tmp_path / "a.tif", np.full_like(GREY, 255)
    alpha[:, 60:] = 0
    tifffile.imwrite(path, np.dstack([PHOTO, alpha]) * scale, photometric="rgb")
    assert np.array_equal(read_image(path), np.where(alpha[:, :, None], PHOTO, 255))
    with_infrared = np.dstack([PHOTO, GREY]) * scale
    tifffile.imwrite(path, with_infrared, photometric="rgb", extrasamples=["unspecified"])
    assert np.array_equal(read_image(path), PHOTO)
    tifffile.imwrite(path, with_infrared, photometric="rgb")
    with pytest.raises(UserError, match="1 or 3 channels"):
        probe(str(path))
    bands = np.dstack([PHOTO, PHOTO]) * scale
    tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match="has 6 channels"):
        probe(str(path))


def test_avif(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(PHOTO).save(tmp_path / "a.avif", quality=100, exif=exif)
    assert np.abs(read_image(tmp_path / "a.avif") - np.rot90(PHOTO, -1).astype(int)).mean() < 4
    assert probe(str(tmp_path / "a.avif")).upright == (96, 128)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_last_bytes_but_no_more(tmp_path, progressive):
    path, content = tmp_path / "a.jpg", jpeg(progressive=progressive)
    whole = np.asarray(Image.open(io.BytesIO(content)))
    for missing, intact_rows in ((1, 96), (2, 96), (10, 78)):
        path.write_bytes(content[:-missing])
        assert probe(str(path)).stored == (128, 96)
        assert np.array_equal(read_image(path)[:intact_rows], whole[:intact_rows])
    for share in (0.3, 0.5, 0.7):
        path.write_bytes(content[: int(share * len(content))])
        with pytest.raises(UserError, match="not a readable image"):
            probe(str(path))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.floats(0.2, 0.99), st.binary(min_size=1, max_size=4), st.booleans())
def test_probe_vouches_for_just_what_can_be_read(tmp_path_factory, place, damage, progressive):
    content, path = bytearray(jpeg(progressive=progressive)), tmp_path_factory.mktemp("a") / "a.jpg"
    start = int(place * len(content))
    content[start : start + 1 + len(damage)] = b"\xff" + damage
    path.write_bytes(content)

    def succeeds(function):
        try:
            function(str(path))
        except UserError:
            return False
        return True

    assert succeeds(probe) == succeeds(read_image)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_tiff_header_is_read_or_refused(tmp_path, tifffile):
    path, rng = tmp_path / "a.tif", np.random.default_rng(0)
    tifffile.imwrite(path, PHOTO[:8, :8].astype(np.float32), photometric="rgb", compression="zlib")
    content, refusals = path.read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.integers(4, 230)] = rng.integers(20)
        path.write_bytes(damaged)
        try:
            assert read_image(path).shape[2] == 3
        except UserError:
            refusals += 1
    assert refusals


def test_too_many_pixels_are_refused_by_every_decoder(tmp_path, tifffile, monkeypatch):
    Image.fromarray(PHOTO).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", PHOTO.astype(np.float32), photometric="rgb")
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    for name in ("a.png", "a.tif"):
        with pytest.raises(UserError, match="more than 1,000 pixels"):
            read_image(tmp_path / name)


def test_masks_are_told_from_photos(tmp_path):
    ids = np.zeros((96, 128), np.uint8)
    ids[10:50, 10:60], ids[60:80, 70:100] = 1, 2
    colors = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)[ids]
    noisy = np.random.default_rng(0).normal(PHOTO, 8).clip(0, 255).astype(np.uint8)
    masks = [ids, ids + 1, ids > 0, ids.astype(np.uint16) * 1000, colors]
    photos = [noisy, noisy[:, :, 0], noisy[:, :, 0] // 16, ids.astype(np.uint16) + 7000]

    def is_label_map(image):
        image.save(tmp_path / "a.png")
        return probe(str(tmp_path / "a.png")).is_label_map

    assert all(is_label_map(Image.fromarray(mask)) for mask in masks)
    assert not any(is_label_map(Image.fromarray(photo)) for photo in photos)
    assert is_label_map(Image.fromarray(colors + 50).quantize())
    assert not is_label_map(Image.fromarray(noisy).quantize())


def test_walk_follows_links_but_not_back_up(tmp_path):
    for name in ("photos/day1/a.jpg", "elsewhere/b.jpg", "private/c.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    photos = tmp_path / "photos"
    (photos / "day1/loop").symlink_to(photos)
    (photos / "day1/up").symlink_to(tmp_path)
    (photos / "day2").symlink_to(tmp_path / "elsewhere")
    assert list(walk(photos)) == [str(photos / "day1/a.jpg"), str(photos / "day2/b.jpg")]
