"""What `make test-gpu` stands on, which can be checked without a GPU."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.gpu import run
from tests.gpu.random_model import SMOLLM2, save_random_model
from tests.tiny_models import GROUPED


def test_the_shape_has_as_many_weights_as_smollm2():
    with torch.device("meta"):
        assert (
            AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SMOLLM2)).num_parameters() == 134_515_008
        )


def test_each_word_that_the_benchmark_draws_is_one_token(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_random_model(tmp_path, **GROUPED))
    vocabulary = tokenizer.get_vocab()
    words = [word for word in vocabulary if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha()]
    assert len(vocabulary) == 49152 > len(words) > 30_000
    assert tokenizer.encode("".join(words).replace("Ġ", " ")) == [vocabulary[word] for word in words]
    assert [len(tokenizer.encode(action)) for action in ("pass", "bet")] == [1, 1]
    assert tokenizer.decode(tokenizer.encode("Zzyzx é")) == "Zzyzx é"


def test_without_a_gpu_nothing_is_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(run, "run_all", pytest.fail)
    monkeypatch.setattr("sys.argv", ["run"])
    with pytest.raises(SystemExit, match="sees no GPU"):
        run.main()
