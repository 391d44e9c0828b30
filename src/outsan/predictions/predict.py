"""`predict`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from outsan import paths
from outsan.collect.ranks import Ranks
from outsan.errors import FolderError, OutsanTypeError, OutsanValueError, OutsanWarning
from outsan.paths import Paths
from outsan.predictions import adapters, fingerprint, preparation, resuming
from outsan.predictions.examples import Examples, is_indexable, parse_columns
from outsan.predictions.folder import LATER_DIGESTS, Folder
from outsan.predictions.lockstep import Lockstep
from outsan.predictions.predictor import Predictor
from outsan.predictions.result import Predictions, missing_positions
from outsan.predictions.shards import encode
from outsan.predictions.steps import OptionalLoss, PredictingRunner
from outsan.predictions.trial import Trial, run_trial
from outsan.predictions.writing import InMemory, Writer
from outsan.trainer.batch_runner import ranks_of
from outsan.trainer.loader import ranks_per_batch
from outsan.trainer.options import Options
from outsan.trainer.patch import require_trainer
from outsan.undo import Overrides, preserve_random_state, restore_on_exit


def predict(
    trainer: Any,
    dataset: Any = None,
    *,
    keep: Paths | None = None,
    columns: str | Iterable[str] | Mapping[str, str] = (),
    folder: str | os.PathLike[str] | None = None,
    **generate_kwargs: Any,
) -> Predictions:
    """Run every example of a dataset, and give each the values that it has alone, with its own loss.

    The trainer need not be patched, and is left as it was. Every rank must call this.

    Args:
        trainer: A `transformers.Trainer`, or an instance of any subclass.
        dataset: By default the trainer's evaluation set.
        keep: The path or paths in the model's output to keep. By default `logits`, or `sequences` when the
            trainer generates. With `()`, only the loss, the labels and the columns are kept.
        columns: The dataset's columns to keep, text included, or a dict from new name to column.
        folder: Store the predictions there as they are made. A later call runs the missing examples, and
            a few stored ones to confirm that they come out the same.
        **generate_kwargs: Passed to `generate`, if the trainer has `predict_with_generate=True`.

    Raises:
        OutsanError: A value cannot be split by example, or the folder cannot be used for these predictions.
    """
    require_trainer(trainer, "predict")
    dataset = trainer.eval_dataset if dataset is None else dataset
    if (
        dataset is None
        or isinstance(dataset, Mapping | str)
        or (isinstance(dataset, DataLoader) and dataset.batch_sampler is not None)
        or not (is_indexable(dataset) or isinstance(dataset, Iterable))
    ):
        found = "this trainer has no eval_dataset" if dataset is None else f"got a {type(dataset).__name__}"
        raise OutsanTypeError(
            f"predict needs one dataset, and {found}. Pass a dataset, or a list of examples, "
            "as its second argument."
        )
    if folder is not None and not is_indexable(dataset):
        raise OutsanValueError(
            "folder needs a dataset that can be indexed, to resume it. Pass one, or no folder."
        )
    if (ranks := ranks_of(trainer)) is None:
        raise OutsanValueError("predict needs torch.distributed to run on several devices. Run it on one.")
    run = _Run(trainer, dataset, ranks, keep, parse_columns(columns), generate_kwargs)
    return restore_on_exit(partial(run.execute, None if folder is None else Folder(folder)))


class _Run:
    def __init__(
        self,
        trainer: Any,
        dataset: Any,
        ranks: Ranks,
        keep: Paths | None,
        columns: dict[str, str],
        generate_kwargs: Mapping[str, Any],
    ) -> None:
        self._trainer, self._dataset, self._ranks, self._columns = trainer, dataset, ranks, columns
        self._generation = preparation.generation_options(trainer, generate_kwargs)
        self._by_default = keep is None
        default = "logits" if self._generation is None else "sequences"
        self._paths = paths.parse(default if keep is None else keep, "keep")
        self._preprocessed = bool(self._paths) and trainer.preprocess_logits_for_metrics is not None
        # Preprocessing gets what it would get from Trainer, or from `patch` with this `keep`.
        as_patch = keep if keep is None or isinstance(keep, str) else self._paths
        self._options = Options(keep=as_patch if self._preprocessed else self._paths)
        taken = ["predictions"] if self._preprocessed else self._paths
        self._require_free(["loss", "label_count", *taken, *(trainer.label_names or ["labels"])])

    def execute(self, folder: Folder | None, overrides: Overrides) -> Predictions:
        trainer, ranks = self._trainer, self._ranks
        model = preparation.prepare_model(trainer, overrides)
        examples = ranks.run(partial(Examples, trainer, self._dataset, self._columns))
        generation = self._generation if self._paths else None
        new_predictor = partial(Predictor, self._runner(model, overrides), examples, generation)
        total = len(self._dataset) if is_indexable(self._dataset) else None
        if folder is None:
            memory = InMemory()
            overrides.on_exit((writer := Writer(memory.write)).stop)
            self._run(new_predictor(), examples, range(total or 0), total, writer)
            return memory.result(ranks)
        made_from, missing = self._open(folder, overrides)
        trial = partial(run_trial, trainer, model, new_predictor())
        if stored := sorted(set(range(len(self._dataset))).difference(missing)):
            sample = self._agreed(partial(resuming.sample, stored, examples))
            self._confirm(folder, sample, made_from, new_predictor(), trial)
        else:
            # The trial runs an example of the first batch, so that a bad one further on stops nothing early.
            among = (missing[: trainer.args.eval_batch_size], missing)
            chosen = [self._agreed(partial(resuming.longest, each, examples)) for each in among if each]
            record = trial(*chosen)._asdict() if chosen else None
            ranks.run(lambda: folder.start(len(missing), made_from, record) if ranks.rank == 0 else None)
        manifest = ranks.run(folder.manifest)
        overrides.on_exit((writer := Writer(partial(folder.write, manifest))).stop)
        try:
            self._run(new_predictor(), examples, missing, total, writer)
        except BaseException as first:
            try:
                writer.finish()
            except Exception as error:
                if not isinstance(first, FolderError):
                    warnings.warn(
                        f"{error} This followed a {type(first).__name__}.", OutsanWarning, stacklevel=2
                    )
            raise
        return ranks.run(partial(Predictions.load, folder.path))

    def _open(self, folder: Folder, overrides: Overrides) -> tuple[dict[str, Any], Sequence[int]]:
        """Take the folder, and return what this run is made from and the positions that it lacks."""
        trainer, ranks, first = self._trainer, self._ranks, self._ranks.rank == 0
        ranks.run(lambda: overrides.on_exit(folder.lock()) if first else None)
        generating = self._generation is not None and bool(self._paths)
        made_from = {
            "weights": ranks.run(partial(fingerprint.of_weights, trainer.model)),
            "offloaded or packed weights": ranks.run(partial(fingerprint.of_other_weights, trainer.model)),
            "adapters": fingerprint.digest(active) if (active := adapters.in_use(trainer.model)) else None,
            "precision": str(trainer.accelerator.mixed_precision),
            "examples": fingerprint.of_examples(self._dataset, ranks),
            "keep": {"paths": sorted(self._paths), "preprocessed": self._preprocessed},
            "columns": self._columns,
            "generation settings": fingerprint.of_generation(trainer.model, self._generation or {})
            if generating
            else None,
        }
        missing: Sequence[int] = range(len(self._dataset))
        with ranks.sharing_errors():
            if first:
                folder.require_made_from(made_from)
                if folder.started:
                    missing = missing_positions(Predictions.load(folder.path, partial=True))
        return made_from, ranks.all_gather(missing, "is opening the folder")[0]

    def _confirm(
        self,
        folder: Folder,
        sample: list[int],
        made_from: dict[str, Any],
        predictor: Predictor,
        trial: Callable[[int, int], Trial],
    ) -> None:
        """Refuse the folder unless its values are this trainer's."""
        recorded = self._ranks.run(folder.manifest).get("trial")
        then = Trial(**recorded) if recorded else None
        # First, as when it was recorded: a forward pass may leave attributes on the model.
        now = trial(then.position, then.long) if then else None
        # A path of `keep` may be there for some batches only.
        rerun = resuming.Rerun(folder, sample, predictor, [*self._columns, *self._paths])
        if then and now:
            rerun.require_same_trial(then, now)
        else:
            rerun.require_same_model(self._trainer.model, [name for name in LATER_DIGESTS if made_from[name]])

    def _agreed(self, choose: Callable[[], Any]) -> Any:
        """What rank 0 chooses. A dataset may give each rank examples of other sizes."""
        with self._ranks.sharing_errors(), Overrides() as overrides:
            preserve_random_state(overrides.on_exit)
            chosen = choose()
        return self._ranks.all_gather(chosen, "is choosing examples to check")[0]

    def _run(
        self,
        predictor: Predictor,
        examples: Examples,
        wanted: Sequence[int],
        total: int | None,
        writer: Writer,
    ) -> None:
        from tqdm.auto import tqdm  # type: ignore[import-untyped]  # transformers requires it.

        trainer, ranks = self._trainer, self._ranks
        sharing = ranks_per_batch(trainer.accelerator)
        shard, stores = ranks.rank // sharing, ranks.rank % sharing == 0
        lockstep = Lockstep(ranks, examples.rounds(wanted, shard, ranks.size // sharing))

        def store(positions: list[int], values: list[dict[str, Any]]) -> None:
            self._require_free({name for example in values for name in example})
            rows = zip(positions, values, examples.columns(positions), strict=True)
            writer.add([encode(at, own | columns) for at, own, columns in rows if at >= 0 and stores])

        hidden = trainer.args.disable_tqdm or ranks.rank > 0
        with tqdm(
            total=total, initial=(total or 0) - len(wanted), unit="example", disable=hidden
        ) as progress:
            for batches, inputs, sizes, _ in lockstep:
                values = predictor.step(batches[shard], inputs, sizes, lockstep)
                lockstep.attempt(partial(store, batches[shard], values))
                progress.set_postfix_str("one at a time" if predictor.one_by_one else "", refresh=False)
                progress.update(sum(position >= 0 for batch in batches for position in batch))
        ranks.run(writer.finish)
        # When resuming, an earlier run may have seen it.
        if predictor.absent and len(wanted) == (total or 0):
            raise OutsanValueError(f"{next(iter(predictor.absent.values()))} No batch had it.")

    def _runner(self, model: Any, overrides: Overrides) -> PredictingRunner:
        trainer = self._trainer
        overrides.set(trainer.args, prediction_loss_only=False)
        if self._generation is not None:
            overrides.set(trainer, _gen_kwargs=self._generation)
            overrides.set(trainer.args, predict_with_generate=bool(self._paths))
        if not self._preprocessed:
            overrides.set(trainer, preprocess_logits_for_metrics=None)
        step = partial(preparation.prediction_step, trainer)
        runner = PredictingRunner(
            trainer, self._options, self._ranks, step, model, (False,), {"ignore_keys": None}
        )
        runner.by_default, runner.exact_loss = self._by_default, OptionalLoss(trainer, self._options)
        return runner

    def _require_free(self, names: Iterable[str]) -> None:
        for name in self._columns.keys() & set(names):
            raise OutsanValueError(
                f"columns names {name!r}, but that name is taken by a value of the predictions. Give the "
                f"column another, as in columns={{{name + '_column'!r}: {self._columns[name]!r}}}."
            )
