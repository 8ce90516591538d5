"""SmolVLM through `trunkline serve` and the openai SDK, against transformers."""

import base64
import io

import openai
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps

from tests.support.image_engines import file_of
from tests.support.processes import serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEAR_TIE = 0.1  # Of the logits.


def ask(client, files, question, edge, max_tokens):
    urls = (f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in files)
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": question}]
    return client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": content}],
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"return_token_ids": True, "mm_processor_kwargs": {"size": {"longest_edge": edge}}},
    )


@torch.no_grad()
def shortfalls(reference, processor, files, question, edge, reply):
    """Return how far each of the reply's tokens is below transformers' best one, given the tokens before it."""
    content = [*({"type": "image"} for _ in files), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(data))) for data in files]
    inputs = processor(text=text, images=[images], size={"longest_edge": edge}, return_tensors="pt")
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    answer = torch.tensor([reply.choices[0].token_ids])
    token_ids = torch.cat([inputs["input_ids"], answer[:, :-1]], 1)
    logits = reference(token_ids, pixel_values=inputs["pixel_values"]).logits[0, -answer.shape[1] :]
    return logits.max(1).values - logits.gather(1, answer.T)[:, 0]


def test_a_turned_photo_gives_transformers_tokens_and_a_second_question_finds_its_pages():
    picture = Image.new("RGB", (300, 200), "white")
    ImageDraw.Draw(picture).ellipse((20, 40, 140, 160), "red")
    (exif := Image.Exif())[0x0112] = 6
    files, question = [file_of(picture, "JPEG", exif=exif)], "What color is the circle, and where is it?"
    with serving(MODEL, "--kv-cache-tokens", "2048") as server:
        client = openai.OpenAI(base_url=f"http://{server.http_address}/v1", api_key="-", max_retries=0)
        reply, second = ask(client, files, question, 512, 16), ask(client, files, "Is it a square?", 512, 1)
    assert "red" in reply.choices[0].message.content.lower()
    assert second.usage.prompt_tokens_details.cached_tokens >= 64
    reference = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    assert shortfalls(reference, processor, files, question, 512, reply).max() < NEAR_TIE
