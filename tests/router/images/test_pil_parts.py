"""The files that `LLM.chat` makes of `image_pil` parts."""

import io

import pytest
from PIL import Image, ImageOps

from tests.support.images import image_file
from trunkline.llm import images
from trunkline.llm.requests import chat_request, completion_request
from trunkline_protos.errors import TrunklineError
from trunkline_router.images.urls import decode_data_url

PHOTO = image_file(64, 48, "JPEG", orientation=6)


def file_of(image):
    messages = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}]
    return decode_data_url(chat_request({"messages": messages}, {}, 1024).messages[0].parts[0].image.url)


def test_a_jpeg_travels_as_its_own_file_until_it_is_changed():
    painted, drafted = Image.open(io.BytesIO(PHOTO)), Image.open(io.BytesIO(PHOTO))
    assert file_of(painted) == file_of(painted) == PHOTO
    painted.paste("red", (0, 0, 9, 9))
    drafted.draft("L", (32, 24))
    for image in (painted, drafted):
        sent = Image.open(io.BytesIO(file_of(image)))
        assert ImageOps.exif_transpose(sent).tobytes() == ImageOps.exif_transpose(image).tobytes()


def test_what_cannot_be_sent_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", len(PHOTO))
    with Image.open(io.BytesIO(PHOTO)) as closed:
        pass
    large = Image.open(io.BytesIO(PHOTO)).convert("RGB")
    for image, problem in ((closed, "closed"), (large, "larger than the limit"), ("a.jpg", "expected a PIL image")):
        with pytest.raises(TrunklineError, match=f"image_pil: .*{problem}"):
            file_of(image)
    with pytest.raises(TrunklineError, match="multi_modal_data: not supported"):
        completion_request({"prompt": "a", "multi_modal_data": {"image": large}}, {}, 1024)
