"""Counting the examples that a length limit cuts, among all the rows that the scan has read."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from outsan.gate.checks.tokens.examples import Tokens, Vocabulary, counted_in
from outsan.gate.checks.tokens.facts import Example, ExampleSummaries, Truncation
from outsan.gate.jobs import faults
from outsan.gate.jobs.datasets import Source, is_stream
from outsan.gate.jobs.job import TrainingJob
from outsan.gate.journal import Skipped
from outsan.undo import Overrides

_EXCERPTS = 8  # For each length that is the longest so far. Decoding takes longer than all the rest.


def may_be_cut(sample: ExampleSummaries) -> bool:
    """Whether some batches, or the trainer's preparation of the data, show that a limit is at work."""
    if not (sample.next_token and sample.collated) or sample.split:
        return False
    given = sample.given
    exceeds = given is not None and sample.limit is not None and given.longest > sample.limit
    return exceeds or bool(sample.truncation().cut)


def count(
    job: TrainingJob, sample: ExampleSummaries, ahead: int | None, rows: int, seconds: float
) -> Truncation:
    """Collate the first `rows` rows, for up to `seconds`. `ahead` is how far the labels are shifted."""
    loader, vocabulary = job.loader(Source("train_dataset"), job.train_dataset), Vocabulary(job)
    end, collator = time.monotonic() + seconds, job.collator
    examples, decoded, longest, uncut = list[Example](), Counter[int](), 0, 0

    def split(chunk: list[Any]) -> list[Tokens]:
        with faults.probe("the rows cannot be collated in their own order"):
            inputs = loader.collate_fn(copy.deepcopy(chunk))
        if not isinstance(inputs, Mapping):
            raise Skipped("the loader's items are whole batches")
        return list(vocabulary.split(inputs, *counted_in(inputs, ahead)))

    with job.dry_run():
        for chunk in _chunks(loader.dataset, rows, job.batch_size):
            found = split(chunk)
            for tokens in found:
                longest = max(longest, length := len(tokens.ids))
                example = vocabulary.summarize(tokens, decode=False)
                if length == longest and example.is_unfinished and decoded[length] < _EXCERPTS:
                    decoded[length] += 1
                    example = vocabulary.summarize(tokens)
                examples.append(example)
            # The collator may be what cuts. A packed row is longer than its examples in any case.
            stored = (row.get("input_ids") for row in chunk if isinstance(row, Mapping) and not sample.packed)
            lengths = [len(ids) for ids in stored if isinstance(ids, Sized)]
            if any(len(tokens.ids) == getattr(collator, "max_length", None) for tokens in found):
                with Overrides() as undo:
                    undo.set(collator, max_length=None)
                    lengths = [len(tokens.ids) for tokens in split(chunk)]
            uncut = max([uncut, *lengths])
            if time.monotonic() > end:
                break
    whole = sample._replace(examples=examples or sample.examples).truncation(uncut)
    return whole if whole.cut and len(examples) >= len(sample.examples) else sample.truncation(uncut)


def _chunks(dataset: Any, rows: int, size: int) -> Iterator[list[Any]]:
    examples = islice(dataset, rows) if is_stream(dataset) else map(dataset.__getitem__, range(rows))
    while True:
        with faults.probe("the rows cannot be read a second time"):
            chunk = list(islice(examples, size))
        if not chunk:
            return
        yield chunk
