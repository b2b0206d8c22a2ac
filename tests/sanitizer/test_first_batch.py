import kit
import pytest
from scripts import indices, only, watch


def past_the_head(image, target):
    target["labels"][0] = 77


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("persistent", [False, True])
def test_the_first_batch_has_its_indices(workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent and workers > 0}
    loader = kit.loader(kit.Spoiled(past_the_head), 8, **options)
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), loader)), "label-out-of-range")
    assert (indices(finding), finding.step) == ([5], 0)


@pytest.mark.parametrize(("workers", "shuffle"), [(0, True), (2, False)])
def test_an_iterator_that_was_made_before_the_session(workers, shuffle):
    batches = iter(kit.loader(kit.Spoiled(past_the_head), 4, shuffle, num_workers=workers))
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), batches)), "label-out-of-range")
    assert indices(finding) == [5]


def test_indices_that_were_shuffled_before_the_session_are_not_guessed():
    batches = iter(kit.loader(kit.Spoiled(past_the_head), 4, num_workers=2))
    finding = only(watch(lambda: kit.fit(kit.faster_rcnn(), batches)), "label-out-of-range")
    assert [sample.index for sample in finding.samples] == [None]
