"""Adding tables to a config keeps the file as its owner saved it."""

import os
import tomllib

import pytest

from runnerd.config.locate import ConfigError, read_toml
from runnerd.init.editing import add_tables

BACKEND = '[backends.lab]\ntype = "hosts"\nhosts = ["dgx"]'
POOL = '[pools."new.1"]\nbackend = "lab"\n# why\nlabels = ["new"]\nlimits = { time = "1h" }'
GITHUB = 'github = { scopes = ["acme/a"], token_file = "absent" }  # ours, café\n'
OLD_BACKEND, OLD_POOL = '{ type = "hosts", hosts = "a" }', '{ backend = "old", labels = "x" }'
TABLES = f"""{GITHUB}
[pools.old]   # first
  backend = 'old'
  labels = [
    "x",  # only one
  ]
[backends]
old = {OLD_BACKEND}
# the end"""
DOTTED = (
    f"{GITHUB}backends.old = {OLD_BACKEND}\npools.old.backend = 'old'\npools.old.labels = 'x'\n"
)
INLINE = f"{GITHUB}backends = {{ old = {OLD_BACKEND} }} # b\npools = {{old = {OLD_POOL}}} # p\n"
DOTTED_INLINE = (
    f"{GITHUB}backends.old = {OLD_BACKEND}\npools = {{ old.backend = 'old', old.labels = 'x' }}"
)


@pytest.mark.parametrize("layout", [TABLES, DOTTED, INLINE, DOTTED_INLINE], ids=range(4))
@pytest.mark.parametrize(
    ("mark", "codec", "newline"),
    [("", "utf-8", "\n"), ("\ufeff", "utf-8", "\r\n"), ("\ufeff", "utf-16-be", "\r\n")],
)
def test_all_that_was_in_the_file_stays(tmp_path, layout, mark, codec, newline):
    path, before = tmp_path / "config.toml", mark + layout.replace("\n", newline)
    path.write_bytes(before.encode(codec))
    assert list(add_tables(path, [BACKEND, POOL]).pools) == ["old", "new.1"]
    assert read_toml(path)["pools"]["new.1"] == tomllib.loads(POOL)["pools"]["new.1"]
    after = path.read_bytes().decode(codec)
    assert after.count("\n") == after.count(newline)
    characters = iter(after)
    assert all(character in characters for character in before)  # text was only inserted
    assert after.startswith(before) == (layout in (TABLES, DOTTED))


def test_link_stays_a_link_and_the_file_keeps_its_mode(tmp_path):
    real, link = tmp_path / "real.toml", tmp_path / "config.toml"
    real.write_text(TABLES)
    real.chmod(0o640)
    os.utime(real, (1, 1))
    link.symlink_to(real.name)
    add_tables(link, [BACKEND, POOL])
    assert link.is_symlink() and real.read_text().endswith(f"# the end\n\n{BACKEND}\n\n{POOL}\n")
    assert (real.stat().st_mode & 0o777, real.stat().st_mtime > 1) == (0o640, True)
    assert set(tmp_path.iterdir()) == {real, link}


@pytest.mark.parametrize(
    ("tables", "mode", "complaint"),
    [
        ([POOL], 0o600, "there is no [backends.lab]"),
        (["[pools.old]\nlabels = 'y'"], 0o600, "has pools.old already"),
        pytest.param(
            [BACKEND, POOL],
            0o400,
            POOL,
            marks=pytest.mark.skipif(os.getuid() == 0, reason="root may write to any file"),
        ),
    ],
)
def test_file_is_untouched_if_the_addition_cannot_work(tmp_path, tables, mode, complaint):
    path = tmp_path / "config.toml"
    path.write_text(TABLES)
    path.chmod(mode)
    with pytest.raises(ConfigError) as refusal:
        add_tables(path, tables)
    assert complaint in str(refusal.value)
    assert (path.read_text(), list(tmp_path.iterdir())) == (TABLES, [path])
