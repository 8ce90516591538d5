"""What a request must wait for before its sequences can join the scheduler."""

from trunkline_protos import errors
from trunkline_protos.v1 import worker_pb2
from trunkline_worker.core.sequence import Sequence
from trunkline_worker.service.adapters.host_cache import Lease
from trunkline_worker.service.images import check_adapter
from trunkline_worker.service.structured_output.grammar import GrammarCompiler, GrammarError
from trunkline_worker.startup.loaded import LoadedModel


def prepare_at_once(sequences: list[Sequence], submit: worker_pb2.Submit, lease: Lease | None) -> bool:
    """Return whether the sequences are ready, which they are with no grammar and no adapter to load."""
    if lease is not None:
        for sequence in sequences:
            sequence.adapter = lease.adapter
    return not submit.HasField("grammar") and (lease is None or (lease.adapter is not None and not submit.images))


async def prepare(
    sequences: list[Sequence],
    submit: worker_pb2.Submit,
    lease: Lease | None,
    grammars: GrammarCompiler,
    model: LoadedModel,
) -> None:
    """Compile the grammar while the adapter loads. Raises a TrunklineError if either fails."""
    if submit.HasField("grammar"):
        try:
            await grammars.attach(sequences, submit.grammar, model)
        except GrammarError as error:
            raise errors.invalid("output_format", str(error)) from None
    if lease is not None:
        adapter = await lease.wait()
        check_adapter(submit, adapter)
        for sequence in sequences:
            sequence.adapter = adapter
