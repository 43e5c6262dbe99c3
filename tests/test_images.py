"""Images as users save them, and their encodings."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

from causalnb import InputError
from causalnb.core.encoding import encode_image_maps, encode_images, encode_texts
from causalnb.core.images import read_image, read_images
from causalnb.core.models import load_model

RGB = np.random.default_rng(0).integers(256, size=(21, 37, 3), dtype=np.uint8)
GREY = RGB[..., 0]


def test_every_form_of_one_picture_reads_alike(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "照片 1.png")
    opaque = np.dstack([RGB, np.full_like(GREY, 255)])
    forms = [
        path,
        str(path),
        path.read_bytes(),
        Image.open(path),
        RGB / 255,
        RGB.astype(int),
        opaque,
    ]
    assert all((read_image(form) == RGB).all() for form in [*forms, torch.tensor(RGB)])
    assert read_images(pd.Series(forms, index=[5] * 7), 8).shape == (7, 8, 8, 3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("array", [GREY, GREY.astype(np.uint16) * 257], ids=["8 bits", "16 bits"])
def test_greyscale_keeps_its_shades(tmp_path, array, suffix):
    Image.fromarray(array).save(path := tmp_path / f"grey.{suffix}")
    assert (read_image(path) == GREY[..., None]).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(tmp_path, mode):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), (0, 0, 0, 255))
    image.convert(mode).save(path := tmp_path / "logo.png")
    assert read_image(path).tolist() == [[[255] * 3, [0] * 3]]


def test_a_rotated_photograph_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to view
    Image.fromarray(np.rot90(RGB)).save(path := tmp_path / "phone.png", exif=exif)
    assert (read_image(path) == RGB).all() and (read_image(Image.open(path)) == RGB).all()


@pytest.mark.parametrize("damage", ["missing", "text", "cut short"])
def test_an_unreadable_image_is_named(tmp_path, damage):
    Image.fromarray(RGB).save(good := tmp_path / "good.png")
    if damage != "missing":
        (tmp_path / "bad.png").write_bytes(
            b"hello" if damage == "text" else good.read_bytes()[:900]
        )
    with pytest.raises(InputError, match=r"image 1 \(.*bad\.png\)"):
        read_images([good, tmp_path / "bad.png"], 8)


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        (RGB, "list of images"),
        ("cat.jpg", "list of images"),
        ([], "one or more"),
        ({"a.png", "b.png"}, "no order"),
        ({"a.png": RGB}, "not a dict"),
        ([RGB.transpose(2, 0, 1)], "shape is"),
        ([RGB * np.nan], "between 0 and 1"),
        ([None], "image 0"),
    ],
)
def test_what_is_not_a_list_of_images_is_refused(sources, cause):
    with pytest.raises(InputError, match=cause):
        read_images(sources, 8)


def test_maps_average_to_the_pooled_vector():
    model = load_model("stand-in", "image", "cpu", torch.float32)
    maps = encode_image_maps([RGB, GREY], model, pixels=64)
    assert maps.mean((2, 3)) == pytest.approx(
        encode_images([RGB, GREY], model, pixels=64), abs=1e-5
    )
    assert encode_image_maps([RGB], model, pixels=64, stage=2).shape[2:] == (8, 8)
    with pytest.raises(InputError, match="stages 0 to 4"):
        encode_image_maps([RGB], model, stage=5)


def test_a_vision_transformer_gives_a_cell_for_each_patch():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    network, processor = transformers.ViTModel(config).eval(), transformers.ViTImageProcessorPil()
    image = read_images([RGB], 48)
    with torch.no_grad():
        inputs = processor(list(image), do_resize=False, return_tensors="pt")
        output = network(**inputs, interpolate_pos_encoding=True, output_hidden_states=True)
    maps = encode_image_maps(image, (network, processor), pixels=48)
    assert maps[0, :, 1, 2] == pytest.approx(
        output.hidden_states[-1][0, 1 + 3 + 2].numpy(), abs=1e-5
    )
    pooled = encode_images(image, (network, processor), pixels=48)
    assert pooled == pytest.approx(output.last_hidden_state[:, 0].numpy(), abs=1e-5)


def test_the_cache_notices_running_statistics_swapped_rows_and_new_tokens():
    model = deepcopy(load_model("stand-in", "image", "cpu", torch.float32))
    before = encode_images([RGB], model)
    next(model.network.buffers()).add_(1)
    assert not np.allclose(encode_images([RGB], model), before)

    network, tokenizer = model = deepcopy(load_model("stand-in", "text", "cpu", torch.float32))
    before = encode_texts(["ab"], model)
    words = network.get_input_embeddings().weight.data
    words.copy_(words.flip(0))
    assert not np.allclose(swapped := encode_texts(["ab"], model), before)
    network.resize_token_embeddings(len(tokenizer) + 1, mean_resizing=False)
    assert encode_texts(["ab"], model) == pytest.approx(swapped)
    tokenizer.add_tokens(["ab"])
    assert not np.allclose(encode_texts(["ab"], model), swapped)
