"""A full disk, Ctrl-C or a kill, before and after every write of every command that changes a site."""

import errno
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from medcss import Site
from medcss.errors import MedcssError
from medcss.privacy.audit import audit
from tests.privacy.synthetic import contents, receive, site_with, step


class Killed(BaseException):
    pass


FAULTS = {
    "full disk": lambda: OSError(errno.ENOSPC, "No space left on device"),
    "ctrl-c": KeyboardInterrupt,
    "kill": Killed,
}
WRITES = [(Path, "mkdir"), (Path, "write_bytes"), (Path, "replace"), (Path, "unlink"), (os, "fsync"), (os, "link")]
NEW_STEP = step("aorta")

# Each command, and the fewest moments at which it must be hit: times three faults, over 300 in all.
COMMANDS = {
    "add": (lambda site, folder: site.store.add_step(*NEW_STEP), 30),
    "import": (lambda site, folder: receive(site, folder.parent / "in.medcss"), 30),
    "remove": (lambda site, folder: site.remove(0), 14),
    "export": (lambda site, folder: site.export(folder / "out.medcss"), 16),
    "public": (lambda site, folder: site.export(folder / "out.medcss", public=True), 30),
}


class Saboteur:
    def __init__(self, fault, moment):
        self.fault, self.countdown = fault, moment

    @property
    def struck(self):
        return self.countdown < 0

    def tick(self):
        self.countdown -= 1
        # A killed process cleans nothing up, so every later write fails too.
        if self.countdown == -1 or (self.struck and self.fault is Killed):
            raise self.fault()

    def wrap(self, write):
        def sabotaged(target, *arguments, **options):
            if write.__name__ == "write_bytes" and self.countdown == 0:
                write(target, arguments[0][: len(arguments[0]) // 2])
            self.tick()
            write(target, *arguments, **options)
            self.tick()

        return sabotaged

    def run(self, action):
        with pytest.MonkeyPatch.context() as patch, suppress(MedcssError, OSError, KeyboardInterrupt, Killed):
            for owner, name in WRITES:
                patch.setattr(owner, name, self.wrap(getattr(owner, name)))
            action()


def state(path):
    store = Site.open(path).store
    steps = [(s.number, s.record, s.read("statistics"), list(s.weights()), s.stored.budget) for s in store.steps]
    return steps, store.values, [entry.action for entry in store.index.ledger]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("command", COMMANDS)
def test_the_site_is_the_old_one_or_the_new_one(tmp_path, command, fault):
    run, moments = COMMANDS[command]
    site_with(tmp_path / "sender", "colon", "rectum").export(tmp_path / "in.medcss")
    original = site_with(tmp_path / "original", "liver", "spleen").store.path
    run(Site.open(shutil.copytree(original, tmp_path / "done" / "site")), tmp_path / "done")
    old, new = state(original), state(tmp_path / "done" / "site")
    outcomes = []
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        site = Site.open(shutil.copytree(original, folder / "site"))
        saboteur = Saboteur(FAULTS[fault], moment)
        saboteur.run(lambda site=site, folder=folder: run(site, folder))
        if not saboteur.struck:
            break
        outcomes.append([old, new].index(state(folder / "site")))
        if state(folder / "site") == old:
            assert not any(any(file.read_bytes()) for file in folder.iterdir() if file.is_file()), "left unrecorded"
        with Site.open(folder / "site").store.writing():
            assert audit(folder / "site").passed
        assert not (folder / "out.medcss").exists() or audit(folder / "out.medcss").passed
    assert len(outcomes) >= moments
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}, "there is one commit point"


@pytest.mark.parametrize("moment", range(2, 32, 3))
def test_init_can_be_tried_again_after_a_full_disk(tmp_path, moment):
    saboteur = Saboteur(FAULTS["full disk"], moment)
    saboteur.run(lambda: Site.create(tmp_path / "site"))
    assert saboteur.struck and contents(tmp_path) == {}
    assert Site.create(tmp_path / "site").audit().passed
