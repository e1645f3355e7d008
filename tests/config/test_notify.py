"""The [notify] section, whose URLs are secrets."""

import sys

import pytest

from runnerd.config.load import load
from runnerd.config.locate import ConfigError
from runnerd.config.without_secrets import load_without_secrets
from runnerd.planner import config_warnings
from tests.harness import toml

URL = "slack://hunter2/#ci"


@pytest.fixture
def write(tmp_path):
    def write(pool=None, **notify):
        values = {
            "github": {"scopes": "acme/a"},
            "pools": {"p": {"labels": "p", **(pool or {"allow_unconfined": True})}},
            "notify": notify,
        }
        path = tmp_path / "config.toml"
        path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in values.items()))
        return path

    return write


@pytest.fixture(autouse=True)
def token(own_environment, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "t")


def test_command_is_split_into_words_and_found_beside_the_config(write, tmp_path):
    command = load(write(command="""./tell -s "a | b" 'x > y' c\\;d""")).notify.command
    assert command == (str(tmp_path / "tell"), "-s", "a | b", "x > y", "c;d")
    assert load(write(command=["sh", "-c", "a | b"])).notify.command == ("sh", "-c", "a | b")


def test_urls_come_from_both_keys_and_a_file_may_have_comments(write, tmp_path):
    (tmp_path / "urls").write_text(f"\ufeff\r\n# chat\r\n {URL}  # ours\r\njson://h\r\n")
    config = load(write(urls="json://h", urls_file="urls"))
    found = {url.secret.get_secret_value(): url.position for url in config.notify.all_urls}
    assert found == {URL: "line 3", "json://h": "line 4"}
    assert "hunter2" not in repr(config) + repr(config.notify.all_urls)


@pytest.mark.parametrize(
    ("notify", "said"),
    [
        ({}, "set command, urls or urls_file"),
        ({"url": URL}, "did you mean urls?"),
        ({"urls": [URL, "hunter2"]}, "URL 2 of urls"),
        ({"urls": [[URL]]}, "notify.urls[0]"),
        ({"urls_file": URL}, "a URL goes in urls"),
        ({"urls_file": "typo"}, "line 2 of urls_file"),
        ({"urls_file": "comments"}, "has only comments"),
        ({"urls_file": "missing"}, "cannot read"),
        ({"command": URL}, "a URL goes in urls"),
        ({"command": "curl hunter2 >log"}, "without a shell"),
        ({"command": "curl 'hunter2"}, "not closed"),
        ({"command": " "}, "must not be empty"),
    ],
)
def test_mistake_is_explained_without_quoting_a_secret(write, tmp_path, notify, said):
    (tmp_path / "typo").write_text(f"{URL}\nslack:/hunter2\n")
    (tmp_path / "comments").write_text(f"#{URL}\n")
    with pytest.raises(ConfigError) as refusal:
        load(write(**notify))
    assert said in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_only_urls_need_apprise(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert load(write(command="mail me")).notify
    with pytest.raises(ConfigError, match=r"notify\.urls: .*runnerd\[notify\]"):
        load(write(urls=URL))


def test_file_with_urls_is_guarded_like_the_token(write, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "urls").write_text(URL)
    (shared / "urls").chmod(0o644)
    write(urls=URL).chmod(0o644)
    config = load(write(urls=URL, urls_file="shared/urls"))
    warnings = config_warnings.find(config, config.secrets_open_to_others())
    assert {warning.key for warning in warnings} == {"notify.urls", "notify.urls_file"}

    pool = {"container": {"engine": "docker", "image": "i"}, "mounts": [f"{shared}:/data"]}
    with pytest.raises(ConfigError, match="a secret of the daemon's"):
        load(write(pool, urls_file="shared/urls"))
    assert load_without_secrets(write(urls_file="missing")).pools
