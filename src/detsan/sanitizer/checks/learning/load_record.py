"""One load that left weights untouched, and whether that is a defect."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor, nn

from detsan.findings import Finding, counted
from detsan.sanitizer.checks.learning.checkpoints import Shapes, Table
from detsan.sanitizer.checks.learning.key_matching import best_renaming, reshaped_keys
from detsan.sanitizer.checks.learning.weights import Weight, name_modules, total_size
from detsan.sanitizer.recording.stacks import Stack

_RULE = "weights-not-loaded"
_NEXT_TO_NOTHING = 0.05
_SAME_MODEL = "Build the model with the settings that it was trained with"


@dataclass(eq=False)
class Load:
    module: weakref.ref[nn.Module]
    stack: Stack
    weights: list[Weight]  # all of the module's
    untouched: dict[Weight, Tensor]  # each with a sample of its values
    given: Shapes  # what the script passed, without the model's own tensors
    tables: list[Table]  # what it was taken from: the latest file, or the dicts inside `given`
    is_nested: bool  # the script passed a whole checkpoint
    round: int  # loads of one round may complete each other
    random: list[Weight] = field(default_factory=list)  # untouched, and never loaded or trained
    ran: set[Weight] = field(default_factory=set)  # those of them whose layer has predicted

    def failure(self) -> Finding | None:
        """The finding if the load missed most of the weights that it was meant to give."""
        wanted = {weight.key: weight.shape for weight in self.untouched}
        if not wanted:
            return None
        own = self._keys
        unused = {k: shape for k, shape in self.given.items() if k in wanted or k not in own}
        if finding := self._misnamed(unused, wanted):
            return finding
        share = total_size(self.untouched) / max(total_size(self.weights), 1)
        if share <= 0.5:
            return None
        reshaped, saved = self._reshaped(wanted)
        if 2 * len(reshaped) > len(own):
            return self._finding(self._other_shape(reshaped[0], saved), f"{_SAME_MODEL}.")
        if 2 * len(unused) > len(self.given) or len(wanted) == len(self.weights):
            return self._unmatched(unused, wanted, share)
        if filtered := self._filtered_out():
            return self._unmatched(filtered, wanted, share)
        return None

    def may_predict_at_random(self) -> bool:
        """False for a small checkpoint that only adds to weights from elsewhere, as LoRA's does."""
        is_addition = (
            self.given.keys() <= self._keys
            and self.weights[0] in self.untouched
            and 2 * total_size(self.untouched) > total_size(self.weights)
        )
        return bool(self.random) and not is_addition

    def random_part(self) -> Finding:
        wanted = {weight.key: weight.shape for weight in self.random}
        part = name_modules(wanted, self._keys)
        message = f"the load left {part} with initial values, and the model predicts with them"
        reshaped, saved = self._reshaped(wanted)
        note = f"The checkpoint has no key {next(iter(wanted))}."
        remedy = "Load a checkpoint that holds this part, or train it before predicting."
        if reshaped:
            note = self._other_shape(reshaped[0], saved)
            remedy = f"{_SAME_MODEL}, such as its number of classes. Or train this part first."
        elif any(wanted.keys() & table.shapes.keys() for table in self.tables):
            note = "The checkpoint has this part, but it was not passed to load_state_dict."
            remedy = "Do not filter out its keys, or train it before predicting."
        elif renaming := best_renaming(self._foreign(), wanted):
            remedy = f"{renaming.action} in the keys of this part."
        return Finding(_RULE, message, help=remedy, notes=(note,), evidence={"keys": list(wanted)})

    @cached_property
    def _keys(self) -> set[str]:
        return {weight.key for weight in self.weights}

    def _foreign(self) -> Shapes:
        return {key: shape for key, shape in self.given.items() if key not in self._keys}

    def _filtered_out(self) -> Shapes:
        """The file's keys that the model lacks, if the script kept what fits and that is little."""
        if total_size(self.random) < (1 - _NEXT_TO_NOTHING) * total_size(self.weights):
            return {}
        for table in self.tables:
            foreign = {key: shape for key, shape in table.shapes.items() if key not in self._keys}
            fitting = table.shapes.items() & {(w.key, w.shape) for w in self.weights}
            is_all_that_fits = fitting <= self.given.items() <= table.shapes.items()
            if is_all_that_fits and 2 * len(fitting) < len(table.shapes):
                return foreign
        return {}

    def _misnamed(self, unused: Shapes, wanted: Shapes) -> Finding | None:
        if unused:
            # A backbone may have most of the values in fewer tensors than the rest of the model.
            is_mostly_random = 2 * total_size(self.random) > total_size(self.weights)
            offered = min(len(self.given), len(wanted)) if is_mostly_random else len(self.given)
            return self._renamed(Table("", unused, None), wanted, offered)
        for table in self.tables:
            # A script that renames keys, or filters out keys that fit, does so on purpose.
            if self.given.keys() <= table.shapes.keys():
                absent = {
                    k: v for k, v in wanted.items() if self.is_nested or k not in table.shapes
                }
                if finding := self._renamed(table, absent, len(table.shapes)):
                    return finding
        return None

    def _renamed(self, table: Table, wanted: Shapes, offered: int) -> Finding | None:
        def is_most(matches: int) -> bool:
            return 2 * matches > min(offered, len(self.weights))

        entry = f"Load checkpoint{table.path}, and not the whole checkpoint."
        if self.is_nested and is_most(len(wanted.items() & table.shapes.items())):
            return self._finding(f"The weights are in its entry {table.path}.", entry)
        renaming = best_renaming(table.shapes, wanted)
        if renaming is None or not is_most(renaming.matches):
            return None
        example = next(key for key in table.shapes if key.startswith(renaming.old))
        note = (
            f"The checkpoint has keys such as {example}. With the right prefix, "
            f"{renaming.matches:,} more would match by name and shape."
        )
        return self._finding(note, f"{entry} {renaming.help}" if self.is_nested else renaming.help)

    def _unmatched(self, unused: Shapes, wanted: Shapes, share: float) -> Finding:
        saved = unused or next((table.shapes for table in self.tables), {})
        if not saved:
            return self._finding("The state dict holds no weights.", is_certain=False)
        note = (
            f"The checkpoint has keys such as {next(iter(saved))}, "
            f"and the model expects {next(iter(wanted))}."
        )
        return self._finding(note, is_certain=share >= 1 - _NEXT_TO_NOTHING)

    def _reshaped(self, wanted: Shapes) -> tuple[list[str], Shapes]:
        """The keys that the checkpoint has in another shape, and all of its shapes."""
        sources = [self.given, *(table.shapes for table in self.tables)]
        return max(((reshaped_keys(s, wanted), s) for s in sources), key=lambda pair: len(pair[0]))

    def _other_shape(self, key: str, saved: Shapes) -> str:
        shape = next(weight.shape for weight in self.weights if weight.key == key)
        return f"{key} has shape {saved[key]} in the checkpoint, and {shape} in the model."

    def _finding(self, note: str, remedy: str = "", is_certain: bool = True) -> Finding:
        keys, total = [weight.key for weight in self.untouched], len(self.weights)
        message = f"the load set none of the model's {counted(total, 'weight tensor')}"
        if len(keys) < total:
            part = name_modules(keys, self._keys)
            message = f"the load missed {len(keys):,} of {counted(total, 'weight tensor')}: {part}"
        return Finding(
            _RULE, message, "warning" if is_certain else "note", help=remedy, notes=(note,)
        )
