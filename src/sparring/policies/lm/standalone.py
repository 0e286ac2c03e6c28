"""The files of an export: weights, a chat template and generation settings that work without Sparring."""

import shutil
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from sparring.core.io import read_json, write_json
from sparring.policies.chat.parsers import PLAIN
from sparring.policies.chat.template import Template
from sparring.policies.lm.model import Model, decoder_layers

_PRELUDE = files(__package__).joinpath("served.jinja").read_text("utf-8").rstrip()
_NO_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    '{{ {"user": "\\nReply:\\n", "assistant": eos_token ~ "\\n"}.get(message.role, "\\n") }}{% endfor %}'
)


def served_template(template: Template) -> str | dict[str, str]:
    """The chat template with which a server renders the prompts that the model was trained on.

    It is the model's own, after what `Template.render` does to a conversation first. The run's `template_args` become
    its defaults.
    """
    tokenizer, plain_tools = template.tokenizer, template.tool_parser is PLAIN
    before = "".join(
        f"{{% set {key} = {key} if {key} is defined else {value!r} %}}"
        for key, value in template.arguments.items()
        if key.isidentifier()
    )
    if (plain_tools or not template.has_system_role) and _PRELUDE not in str(tokenizer.chat_template):
        flags = {
            "plain_tools": plain_tools,
            "system_role": template.has_system_role,
            "takes_parts": template.takes_parts,
        }
        before += "".join(f"{{% set sparring_{name} = {value} %}}" for name, value in flags.items()) + _PRELUDE
    own = tokenizer.chat_template
    if isinstance(own, dict) and not plain_tools:
        return {name: before + text for name, text in own.items()}
    start = tokenizer.decode(tokenizer.encode(""))  # which a model without a template gets from its tokenizer
    return before + (tokenizer.get_chat_template() if own else start + _NO_TEMPLATE)


def write_standalone(policy: Mapping[str, Any], folder: Path, *, merge: bool) -> Model:
    """Write the weights, a tokenizer that prompts as the policy does, and generation settings that sample so."""
    adapter = [] if merge else list(Path(policy["model"]).glob("adapter_*"))
    # Whole weights stay in float32, as bfloat16 would round much of what was learnt away. A mere base is only read.
    model = Model(policy["model"], None, torch.device("cpu"), torch.bfloat16 if adapter else torch.float32)
    template = Template(model.tokenizer, policy.get("template_args", {}), stops=model.stops)
    model.tokenizer.chat_template = served_template(template)
    folder.mkdir()
    if adapter:
        for file in adapter:
            shutil.copyfile(file, folder / file.name)
        _use_names_of_base(model, folder)
        model.tokenizer.save_pretrained(folder)
    else:
        if model.has_adapter:
            model.merge()
        model.save(folder)
    transformers.GenerationConfig(
        do_sample=True,
        temperature=float(policy["temperature"]),
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        max_new_tokens=policy["max_new_tokens"],
        eos_token_id=template.ends,
        pad_token_id=template.ends[0] if model.tokenizer.pad_token_id is None else model.tokenizer.pad_token_id,
    ).save_pretrained(folder)
    return model


def _use_names_of_base(model: Model, folder: Path) -> None:
    """Of a base that also reads images, Transformers may load the language model alone, under shorter names.

    A server loads the whole base, and skips an adapter's weights if their names are not those of the whole.
    """
    if not model.multimodal or model.network.config.model_type == model.base_config.model_type:
        return
    with torch.device("meta"):
        whole = transformers.AutoModelForImageTextToText.from_config(model.base_config)
    short, full = (_name_of_decoder(network) for network in (model.network, whole))

    def renamed(name: str) -> str:
        return full + name.removeprefix(short) if name.startswith(short) else name

    prefix, file = "base_model.model.", folder / "adapter_model.safetensors"
    weights = {prefix + renamed(key.removeprefix(prefix)): x.clone() for key, x in load_file(file).items()}
    save_file(weights, file, metadata={"format": "pt"})
    # In full, so that PEFT fails on the language model alone. With mere suffixes it would load no weight, and go on.
    targets = {key: sorted(map(renamed, names)) or None for key, names in model.targets().items()}
    write_json(folder / "adapter_config.json", read_json(folder / "adapter_config.json") | targets)


def _name_of_decoder(network: Any) -> str:
    layers = decoder_layers(network)
    return next(name for name, module in network.named_modules() if module is layers).rpartition(".")[0] + "."
