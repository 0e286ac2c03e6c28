"""The chat template of an export, with which a server writes the prompts that the model was trained on."""

from importlib.resources import files

from sparring.policies.lm.dialects import PLAIN
from sparring.policies.lm.template import Template

_PRELUDE = files(__package__).joinpath("served.jinja").read_text("utf-8").rstrip()
_NO_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    '{{ {"user": "\\nReply:\\n", "assistant": eos_token ~ "\\n"}.get(message.role, "\\n") }}{% endfor %}'
)


def served_template(template: Template) -> str | dict[str, str]:
    """The model's own template, after what `Template.render` does to a conversation first.

    The run's `template_args` become its defaults.
    """
    tokenizer, plain_tools = template.tokenizer, template.dialect is PLAIN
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
    if isinstance(own := tokenizer.chat_template, dict) and not plain_tools:
        return {name: before + text for name, text in own.items()}
    start = tokenizer.decode(tokenizer.encode(""))  # which a model without a template gets from its tokenizer
    return before + (tokenizer.get_chat_template() if own else start + _NO_TEMPLATE)
