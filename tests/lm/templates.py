"""The chat templates that TRL ships, each in a tokenizer that has its family's control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")  # importing TRL takes seconds
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# The tokenizer's own end token, which in many families does not end a turn.
EOS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "gemma|diffusion": "<eos>",
    "gptoss": "<|return|>",
    "llama": "<|end_of_text|>",
    "mistral|llava": "</s>",
    "": "<|endoftext|>",
}
_CONTROL = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|assistant|s)>|\[/?(?:INST|THINK|SYSTEM_PROMPT)]"  # noqa: RUF001
)


def for_family(table, name):
    return next(value for family, value in table.items() if re.match(family, name))


def tokenizer_with(name):
    """One token for each byte, and a special one for each control token that the template spells."""
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    raw = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    raw.add_special_tokens(sorted(set(_CONTROL.findall(template))))
    return PreTrainedTokenizerFast(
        tokenizer_object=raw, bos_token="<bos>", eos_token=for_family(EOS, name), chat_template=template
    )
