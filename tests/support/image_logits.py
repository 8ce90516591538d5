"""Compares whole distributions with transformers', for prompts with images."""

import torch


def _reference_logprobs(reference, inputs, output=()):
    """[positions, vocabulary], for the prompt followed by `output`."""
    added = torch.tensor([output], dtype=torch.int64)
    tails = {"input_ids": added, "attention_mask": added * 0 + 1}
    tails |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), added * 0)
    extended = {key: torch.cat([each, tails[key]], dim=1) if key in tails else each for key, each in inputs.items()}
    with torch.no_grad():
        return reference(**extended, use_cache=False).logits[0].log_softmax(dim=-1)


def no_placeholders(reference):
    """A bias that keeps a random model from writing placeholders, which transformers would take for more images."""
    ids = [getattr(reference.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    return tuple((token, -100.0) for token in ids if token is not None)


def logprob_errors(outcome, reference, inputs):
    """[positions, vocabulary], for every position of which the outcome has the logprobs."""
    entries = outcome.prompt_logprobs + outcome.logprobs
    found = torch.tensor([[value for _, value in sorted(each.top)] for each in entries])
    return (found - _reference_logprobs(reference, inputs, outcome.token_ids)[-len(found) - 1 : -1]).abs()
