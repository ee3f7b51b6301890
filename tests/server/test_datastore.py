"""The cap and the lifetime."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from medcss.io.formats.nrrd import Segment
from medcss.server.datastore import SPARE_HOURS, Datastore, ScanKey
from medcss.server.errors import RequestError
from medcss.server.submission import Submission
from medcss.server.uploads import MemoryFile


def upload(datastore, patient, name, client=("127.0.0.1", "user")):
    return datastore.add(ScanKey(name, client), MemoryFile("the scan.nii", bytes(20_000)), bytes([patient]))


def label(size=100):
    return Submission(MemoryFile("the label.nii", bytes(size)), (Segment("liver", 0, 1),), frozenset(), ())


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from(["session", "upload", "label", "forget"]), st.integers(0, 5), st.sampled_from("ab")),
        min_size=10,
    )
)
def test_the_cap_holds_and_costs_no_label_and_no_name_leads_to_another_patient(actions):
    datastore, accepted, named = Datastore(80_000, hours=1), {}, {}
    for action, number, name in actions:
        key = ScanKey(name, None if action == "session" else ("127.0.0.1", "user"))
        with suppress(RequestError):
            if action == "label":
                datastore.submit(scan := datastore.get(key), submission := label(4000 * number))
                accepted[scan.digest] = submission
            elif action == "forget":
                datastore.forget(key)
            else:
                named[key] = bytes([number])
                upload(datastore, number, name, key.client)
        assert datastore.size <= datastore.capacity
        assert {scan.digest: submission for scan, submission in datastore.labelled.values()} == accepted
        assert all(named[key] == scan.digest for scan in datastore.scans for key in scan.keys)


def test_sessions_make_way_but_a_scan_that_waits_for_its_label_does_not():
    datastore = Datastore(50_000, hours=1)
    waiting, _ = upload(datastore, 1, "a"), upload(datastore, 2, "session", client=None)
    other = upload(datastore, 3, "b")
    assert datastore.scans == [waiting, other]
    with pytest.raises(RequestError, match="the scan was not accepted"):
        upload(datastore, 4, "c")
    with pytest.raises(RequestError, match="the label was not accepted"):
        datastore.submit(waiting, label(10_000))


def test_a_label_expires_aloud_and_never_during_training(caplog):
    now = [0.0]
    datastore = Datastore(10**6, hours=72, clock=lambda: 3600 * now[0])
    session, idle, trained = upload(datastore, 1, "s", None), upload(datastore, 2, "a"), upload(datastore, 3, "b")
    datastore.submit(idle, label())
    datastore.submit(trained, label())
    trained.submission.in_training = True
    for now[0], held in ((SPARE_HOURS - 1, [session, idle, trained]), (71, [idle, trained]), (73, [trained])):
        datastore.expire()
        assert datastore.scans == held
    assert datastore.expired == 1 and "scan 2 expired untrained" in caplog.text


def test_a_label_that_was_corrected_during_training_goes_on_waiting():
    datastore = Datastore(10**6, hours=1)
    first, second = upload(datastore, 1, "a"), upload(datastore, 2, "b")
    labels = [label(), label()]
    datastore.submit(first, labels[0])
    datastore.submit(second, labels[1])
    datastore.submit(second, corrected := label())
    datastore.release(labels, ["liver"])
    assert datastore.labelled == {2: (second, corrected)} and corrected.names == ["liver"]
