"""The text that a row keeps of each sampled token."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import sparring
from sparring.policies.lm.spelling import Speller


def test_a_character_in_several_tokens_goes_to_the_last():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: place for place, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise)
    tokens = tokenizer.encode("é 🎲!")
    assert Speller(tokenizer).texts(tokens) == ["", "é", " ", "", "", "", "🎲", "!"]
    assert Speller(tokenizer).texts(tokens[:4]) == ["", "é", " ", "\N{REPLACEMENT CHARACTER}"]  # cut off in the die


def test_a_word_keeps_the_space_that_sentencepiece_would_drop():
    wordwise = Tokenizer(models.WordLevel({"▁a": 0, "▁good": 1, "▁bet": 2}, "▁a"))
    wordwise.pre_tokenizer, wordwise.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert Speller(PreTrainedTokenizerFast(tokenizer_object=wordwise)).texts([1, 2]) == [" good", " bet"]


@pytest.mark.parametrize("mode", ["choose", "reason"])
def test_a_row_spells_its_reply(tiny, mode):
    played = sparring.play("kuhn", f"hf:{tiny()}(mode={mode}, max_new_tokens=12)", "random", episodes=4)
    rows = [row for row in played.steps.rows() if row["tokens"]]
    assert rows
    for row in rows:
        assert len(row["token_texts"]) == len(row["tokens"])
        assert "".join(row["token_texts"]).startswith(row["response"])  # and then the token that ends it
