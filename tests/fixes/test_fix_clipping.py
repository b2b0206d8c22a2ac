"""`check`, training and `fix` agree on the boxes that cross the image edge."""

from dataset_files import voc_object, write_voc

import detsan


def test_only_the_finding_says_what_training_does(source, repaired):
    write_voc(source, "a", voc_object((50, 10, 74, 30)))
    (finding,) = detsan.check(source).findings
    (change,) = repaired(source).repair.changes
    assert finding.message == f"{change.reason}; detsan clips it"
