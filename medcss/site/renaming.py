"""Renaming a structure in every step, and taking one out of them."""

from medcss.errors import ConfigError
from medcss.io.names import Spellings, fold, listed
from medcss.privacy.screening import screen_names
from medcss.store.folder import Store, StoredStep
from medcss.store.index import CHECKPOINT, Index, is_weights
from medcss.store.ledger import Action
from medcss.store.schema import MAX_NAME_LENGTH, Rename, with_renamed_keys
from medcss.store.tensors import decode_statistics, encode_statistics, sha256


def rename_structure(store: Store, old: str, new: str) -> None:
    """Its output value and its masks stay as they are."""
    new = new.strip()
    if not fold(new) or len(new) > MAX_NAME_LENGTH or not new.isprintable() or "," in new or "=" in new:
        raise ConfigError(f"the new name must have 1 to {MAX_NAME_LENGTH} printable characters, and no , or =.")
    screen_names([new], "the new name")
    with store.writing():
        old = known_structure(store, old)
        taken = {fold(name) for step in store.steps for name in step.record.names} - {fold(old)}
        meant = Spellings(store.config.structures)(new)
        if fold(new) in taken or fold(meant) in taken:
            raise ConfigError(f"'{new}' is already a structure of this site. Choose another name, or remove that one.")
        if fold(meant) != fold(new):
            raise ConfigError(f"config.toml makes '{new}' an alias of '{meant}'. Rename that table there first.")
        index, files = rewritten(store, store.index, lambda name: new if fold(name) == fold(old) else name, "rename")
        (store.path / CHECKPOINT).unlink(missing_ok=True)
        store.commit(index.with_name(fold(old), fold(new)), files)


def known_structure(store: Store, name: str) -> str:
    """The site's spelling of a name. Raises ConfigError if no step has it."""
    names = list(dict.fromkeys(name for step in store.steps for name in step.record.names))
    spelt = Spellings(store.config.structures, names)(name)
    if spelt not in names:
        remedy = f"Its structures are: {listed(names)}." if names else "It has none."
        raise ConfigError(f"{store.path}: there is no structure '{name}'. {remedy}")
    return spelt


def rewritten(store: Store, index: Index, rename: Rename, action: Action) -> tuple[Index, dict[str, bytes]]:
    """The index with `rename` applied to every step and score, and the new files that it lists."""
    changed, files = [], dict[str, bytes]()
    for step in index.steps:
        record = step.record.renamed(rename)
        carried = [source.record for source in index.sources(step)]
        if record == step.record and all(source.renamed(rename) == source for source in carried):
            continue
        read, later = StoredStep(store.path, step).read, step.with_record(record)
        parts = {
            p: encode_statistics(decode_statistics(read(p)).renamed(rename)) for p in later.hashes if not is_weights(p)
        }
        hashes = later.hashes | {part: sha256(data) for part, data in parts.items()}
        later = later.model_copy(update={"hashes": hashes, "revision": step.revision + 1})
        files |= {later.file(part): data for part, data in parts.items()}
        changed.append(later)
    index = index.with_changed(*changed)
    if scores := index.evaluation:
        rows = {n: with_renamed_keys(row, rename) for n, row in scores.dice.items()}
        index = index.with_scores(rows, scores.patients)
    return index.logged(action, list(map(index.mention, changed))) if changed else index, files
