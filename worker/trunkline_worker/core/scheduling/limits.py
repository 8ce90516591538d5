"""The limits of one step."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    num_stages: int = 1  # The pipeline-parallel size.

    @property
    def max_logit_rows(self) -> int:
        """The most positions that a step samples. Draft tokens use the rows that the sequences leave."""
        return max(self.max_num_seqs, 32)

    @property
    def max_tokens_in_flight(self) -> int:
        """A GPU's runner has two steps in flight, and a pipeline has one in each stage."""
        return max(2, self.num_stages) * self.max_num_batched_tokens
