"""Model control and streaming with tritonclient. It runs in that environment, and raises at anything wrong."""

import queue
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.http


def control(client):
    client.load_model("double")
    assert client.is_model_ready("double")
    client.unload_model("double")
    assert not client.is_model_ready("double")


def stream(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for line in (b"1 2", b"oops", b"3 4"):
        given = tritonclient.grpc.InferInput("LINE", [1, 1], "BYTES")
        given.set_data_from_numpy(np.array([[line]], object))
        client.async_stream_infer("pipeline", [given], enable_empty_final_response=True)
    client.stop_stream()
    assert answers.get().as_numpy("SUM").item() == b"1+4=5"
    assert answers.get().message() == "in the step parse: expected numbers"
    assert answers.get().as_numpy("SUM").item() == b"9+16=25"


if __name__ == "__main__":
    control(grpc_client := tritonclient.grpc.InferenceServerClient(sys.argv[1]))
    control(http_client := tritonclient.http.InferenceServerClient(sys.argv[2]))
    stream(grpc_client)
    (broken,) = (each for each in http_client.get_model_repository_index() if each["name"] == "sequences")
    assert (broken["state"], "sequence_batching" in broken["reason"]) == ("UNAVAILABLE", True)
    steps = grpc_client.get_model_config("pipeline").config.ensemble_scheduling.step
    assert [each.model_name for each in steps] == ["sum", "parse", "squares"]
