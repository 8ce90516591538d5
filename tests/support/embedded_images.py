"""Runs prompts whose images transformers has embedded, which tests the language model apart from any tower."""

from dataclasses import dataclass, replace
from itertools import groupby

import torch

from tests.support.engines import sequence
from tests.support.vocabularies import VOCAB_SIZE
from trunkline_worker.core.step import ImageEmbeddings, ImageSpan, chunk_end


@dataclass(frozen=True)
class EmbeddedPrompt:
    token_ids: list
    spans: tuple
    values: list  # For each span.

    def sequence(self, max_tokens, output=(), **sampling):
        """With `output`, it resumes a stream that another worker began."""
        request = sequence(self.token_ids, max_tokens, logprobs=VOCAB_SIZE, **sampling)
        request.token_ids += output
        return request


def embed(reference, inputs):
    """Take the image rows from what `reference` gives its text model."""
    given = {}
    with reference.get_decoder().register_forward_pre_hook(
        lambda _, __, kwargs: given.update(kwargs), with_kwargs=True
    ):
        reference_logprobs(reference, inputs)
    token_ids = inputs["input_ids"][0]
    is_image = token_ids == reference.config.image_token_id
    values = torch.cat([given["inputs_embeds"][0, is_image], *(given.get("deepstack_visual_embeds") or ())], dim=1)
    grids = iter((inputs["image_grid_thw"][:, 1:] // 2).tolist() if "image_grid_thw" in inputs else ())
    spans, start = [], 0
    for is_run, run in groupby(is_image.tolist()):
        length = len(list(run))
        spans += [ImageSpan(start, length, tuple(next(grids, (0, 0))))] if is_run else []
        start += length
    return EmbeddedPrompt(token_ids.tolist(), tuple(spans), values.split([span.length for span in spans]))


def reference_logprobs(reference, inputs, output=()):
    """[positions, vocabulary], for the prompt followed by `output`."""
    added = torch.tensor([output], dtype=torch.int64)
    tails = {"input_ids": added, "attention_mask": added * 0 + 1}
    tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), added * 0)
    extended = {key: torch.cat([each, tails[key]], dim=1) if key in tails else each for key, each in inputs.items()}
    with torch.no_grad():
        return reference(**extended, use_cache=False).logits[0].log_softmax(dim=-1)


def text_only(reference):
    """A bias that keeps a random model from writing placeholders, which transformers would take for more images."""
    ids = [getattr(reference.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    return tuple((token, -100.0) for token in ids if token is not None)


def distributions(outcome):
    entries = outcome.prompt_logprobs + outcome.logprobs
    return torch.tensor([[value for _, value in sorted(each.top)] for each in entries])


def feed(engine, prompts, *, chunk_size, is_bidirectional):
    """Add these prompts' images to the engine's plans, and cut prefills into chunks of about `chunk_size`."""
    cache, launch, rows = engine.scheduler.cache, engine.runner.launch, {}
    end_of_prefill = cache.end_of_prefill

    def find(token_ids):
        matches = (each for each in prompts if list(token_ids[: len(each.token_ids)]) == each.token_ids)
        return next(matches, EmbeddedPrompt([], (), []))

    def end_early(table, start, end, waiting):
        end = end_of_prefill(table, start, min(end, start + chunk_size), waiting)
        return chunk_end(find(table.sequence.token_ids).spans if is_bidirectional else (), start, end)

    def launch_with_images(plan):
        rows.update({each.row: find(each.token_ids) for each in plan.new_sequences})
        embeddings = tuple(
            ImageEmbeddings(chunk.row, span.start, values)
            for chunk in plan.chunks
            for span, values in zip(rows[chunk.row].spans, rows[chunk.row].values, strict=True)
            if span.start < chunk.end and chunk.start < span.end
        )
        new_sequences = tuple(replace(each, images=rows[each.row].spans) for each in plan.new_sequences)
        launch(replace(plan, new_sequences=new_sequences, image_embeddings=embeddings))

    cache.end_of_prefill, engine.runner.launch = end_early, launch_with_images
    return engine
