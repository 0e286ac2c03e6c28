import gc
import logging
import os
import signal
import ssl
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

os.environ["OMP_NUM_THREADS"] = "1"  # the tests themselves run in parallel
STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
os.fsync = lambda descriptor: None  # it only guards against a power cut, and would be a large part of a short run
gc.set_threshold(200_000)  # until the test modules are imported

# With `thinking` it opens each reply with a tag, and drops the thinking of earlier replies.
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] if thinking else m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ '<think>' if thinking }}{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": ("llama", GROUPED),
    "wide-llama": ("llama", {**GROUPED, "hidden_size": 128, "intermediate_size": 128, "mlp_bias": True}),
    "deep-llama": ("llama", {**GROUPED, "num_hidden_layers": 5}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 16}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 3, "n_head": 4}),  # with its default dropout of 0.1
    "short-window": ("mistral", {**GROUPED, "sliding_window": 8}),
    "long-window": ("gemma3_text", {**GROUPED, "head_dim": 8, "sliding_window": 512, "sliding_window_pattern": 2}),
    "scaled-logits": ("granite", {**GROUPED, "logits_scaling": 4.0}),
    "recurrent": ("lfm2", {**GROUPED, "layer_types": ["conv", "full_attention", "conv"]}),
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """In a new environment, imports are mostly compiling. Workers then take turns, so that only the first does it."""
    torch = find_spec("torch")
    if "PYTEST_XDIST_WORKER" not in os.environ or sys.dont_write_bytecode or Path(torch.cached).exists():
        return (yield)
    with FileLock(Path(sys.prefix, "compiling.lock")):
        return (yield)


def pytest_collection_finish():
    """Every full collection would otherwise walk all that the test modules have imported."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
    frozen = gc.get_freeze_count()
    gc.get_freeze_count = lambda: frozen  # each run asks whether there are any, and counting walks them all


@pytest.fixture(scope="session", autouse=True)
def no_test_writes_into_the_checkout(pytestconfig):
    def listed():
        return {path.name for path in pytestconfig.rootpath.iterdir() if not path.name.startswith((".", "__"))}

    before = listed()
    yield
    assert listed() == before


@pytest.fixture(scope="module", autouse=True)
def later_imports_are_frozen_too():
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 20:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def every_run_gets_its_report():
    """A run survives a fault in its report with a warning, which would hide that fault from these tests."""

    def fail_on_a_lost_report(record):
        return "but its report is not" not in str(record.msg) or pytest.fail(record.getMessage())

    logging.getLogger("sparring").addFilter(fail_on_a_lost_report)


@pytest.fixture(scope="session", autouse=True)
def certificates_are_read_once():
    """Every API policy makes an HTTP client, which reads all of the system's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ssl, "create_default_context", cache(ssl.create_default_context))
        yield


@pytest.fixture(scope="session", autouse=True)
def each_game_is_solved_once():
    """Every report of a run on Leduc poker asks OpenSpiel for the same equilibrium, which takes seconds."""
    import pyspiel

    real, solved = pyspiel.CFRPlusSolver, {}

    class Solver:
        def __init__(self, game):
            self.game, self.iterations = game, 0

        def evaluate_and_update_policy(self):
            self.iterations += 1

        def average_policy(self):
            if (key := (str(self.game), self.iterations)) not in solved:
                solved[key] = real(self.game)
                for _ in range(self.iterations):
                    solved[key].evaluate_and_update_policy()
            return solved[key].average_policy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyspiel, "CFRPlusSolver", Solver)
        yield


def train_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    import sparring

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=["<|start|>", "<|end|>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator([sparring.load_game(name).rules for name in ("kuhn", "mini-hanabi")], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", additional_special_tokens=["<|start|>"]
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes the folder of a small random model. Many of its tokens end a reply, so replies vary in length."""

    @cache
    def make(name="llama"):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        kind, sizes = ARCHITECTURES[name]
        tokenizer, folder = train_tokenizer(), tmp_path_factory.mktemp(name)
        tokenizer.chat_template = None if name == "gpt2" else CHAT_TEMPLATE
        ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, initializer_range=0.15, **ids, **sizes))
        # The sampler must ignore all of these but the end tokens.
        model.generation_config.update(
            eos_token_id=[1, *range(130, 190)], do_sample=True, top_k=2, repetition_penalty=3.0
        )
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make
