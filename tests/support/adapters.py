"""LoRA adapters that peft makes, and what peft computes with them."""

import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import reference_model
from tests.support.engines import sequence

WEIGHTS = "adapter_model.safetensors"


def make_adapter(base, folder, seed=0, saving=None, **options):
    """The factors are random, since peft's start changes nothing. `saving` goes to `save_pretrained`."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(reference_model(base), peft.LoraConfig(**options))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, 0.1, generator=generator)
        model.save_pretrained(folder, **saving or {})
    return folder


def peft_logprobs(base, adapter, token_ids):
    """[positions, vocabulary], from the saved folder."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.PeftModel.from_pretrained(reference_model(base), adapter).eval()
        return model.base_model.model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(dim=-1)


def edit_factors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


def adapted(adapter, prompt, max_tokens, **sampling):
    """A sequence that uses a packed adapter, or the base model for None."""
    request = sequence(prompt, max_tokens, **sampling)
    if adapter is not None:
        request.adapter, request.root_hash = adapter, adapter.digest.encode()
    return request
