"""A saved policy as files that need no Sparring."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sparring.policies.lm.model import Model
from sparring.policies.lm.template import Template


def write_standalone(policy: Mapping[str, Any], folder: Path, *, merge: bool) -> Model:
    """Write the weights, the tokenizer, and generation settings that sample as the policy does."""
    from transformers import GenerationConfig

    adapter = [] if merge else list(Path(policy["model"]).glob("adapter_*"))
    # Whole weights stay in float32, as bfloat16 would round much of what was learnt away. A mere base is only read.
    model = Model(policy["model"], None, torch.device("cpu"), torch.bfloat16 if adapter else torch.float32)
    folder.mkdir()
    if adapter:
        for file in adapter:
            shutil.copyfile(file, folder / file.name)
        model.tokenizer.save_pretrained(folder)
    else:
        if model.has_adapter:
            model.merge()
        model.save(folder)
    ends = Template(model.tokenizer, {}, stops=model.stops).ends
    GenerationConfig(
        do_sample=True,
        temperature=float(policy["temperature"]),
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        max_new_tokens=policy["max_new_tokens"],
        eos_token_id=ends,
        pad_token_id=ends[0] if model.tokenizer.pad_token_id is None else model.tokenizer.pad_token_id,
    ).save_pretrained(folder)
    return model
