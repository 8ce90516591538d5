"""Grammars over a tokenizer that does not match the model's vocabulary."""

from tests.support import vocabularies
from trunkline_worker.service.structured_output.grammar import _index_vocabulary


def test_added_tokens_that_the_model_lacks_are_left_out():
    tokenizer = vocabularies.byte_level()
    vocab_size = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<image_soft_token>"])
    assert _index_vocabulary(tokenizer.to_str().encode(), vocab_size, (vocabularies.EOS,)).vocab_size == vocab_size
