"""A worker may ask a request for a file while it decodes, if another request needs the same image."""

from trunkline_protos.v1.worker_pb2 import Output
from trunkline_router.workers.connection import _merged


def test_asking_for_a_file_stays_apart_from_the_tokens_of_the_first_choice():
    ask = Output(request_id=1, wanted_images=[b"digest"])
    outputs = [Output(request_id=1, token_ids=[5]), ask, Output(request_id=1, token_ids=[6])]
    assert _merged(outputs) == [Output(request_id=1, token_ids=[5, 6]), ask]
