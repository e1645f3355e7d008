import re
from pathlib import Path

import pytest

from runnerd.config import fields, locate, settings
from runnerd.config.durations import parse_duration
from runnerd.config.github import GitHub
from runnerd.config.load import build, load
from runnerd.config.locate import ConfigError

ROOT = Path(__file__).parents[2]
BASE = """
[github]
scopes = ["acme/solver"]
token_file = "token"
#github
[backends.hpc]
type = "slurm"
ssh = "login"
#backend
[pools.gpu]
backend = "hpc"
labels = ["gpu"]
#pool
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "token").write_text("ghp_secret\n")

    def read(text=BASE, encoding="utf-8", **more):
        for section, lines in more.items():
            key = lines.partition(" =")[0]
            if key != "scopes" or section == "github":
                text = re.sub(rf"(?m)^{re.escape(key)} =.*$", "", text)
            text = text.replace(f"#{section}", lines)
        (tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return load(tmp_path / "config.toml")

    return read


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("2d", 172800),
        ("03:00:00", 10800),
        ("1-02:00:00", 93600),
        ("90 min", 5400),
        (" 1.5H ", 5400),
    ],
)
def test_durations_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("value", [90, "90", "1:30", "", "-5m", "5 months", "1h30", "9" * 99 + "s"])
def test_ambiguous_duration_is_refused(value):
    with pytest.raises(ValueError, match=r"duration|unit"):
        parse_duration(value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_work(read, tmp_path, encoding):
    (tmp_path / "token").write_bytes("ghp_secret\r\n".encode(encoding))
    config = read(BASE.replace("\n", "\r\n"), encoding)
    assert config.github.credential.get_secret_value() == "ghp_secret"


@pytest.mark.parametrize(
    "scope",
    [
        "Acme/Solver",
        "acme/solver/",
        "https://github.com/acme/solver",
        "git@github.com:acme/solver.git",
    ],
)
def test_pasted_repository_address_is_a_scope(read, scope):
    assert read(github=f'scopes = "{scope}"').github.scopes[0].name == "acme/solver"


@pytest.mark.parametrize(
    ("url", "api"),
    [
        ("https://github.com/", "https://api.github.com"),
        ("https://api.github.com", "https://api.github.com"),
        ("https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("https://git.acme.example:8443/api/v3/", "https://git.acme.example:8443/api/v3"),
        ("http://127.0.0.1:8000", "http://127.0.0.1:8000/api/v3"),
    ],
)
def test_api_address_follows_from_the_url(read, url, api):
    assert read(github=f'url = "{url}"').github.api_url == api


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"github": 'url = "http://git.example"'}, "github.url: http would expose the token"),
        ({"github": 'scopes = ["acme"]'}, "github.scopes[0]: acme must list what it serves"),
        ({"github": 'scopes = ["a/b/c"]'}, "github.scopes[0].name: 'a/b/c' is not owner/repo"),
        ({"github": 'scopes = [{name="enterprises/e", repositories="*"}]'}, '"org/*"'),
        ({"github": 'token_file = "none"'}, "none: No such file or directory"),
        ({"github": "app_id = 1"}, "needs both app_id and private_key_file"),
        ({"github": "poll_interval = 15"}, "github.poll_interval: 15 needs a unit"),
        ({"github": '[webhook]\nlisten = "127.0.0.1:80"'}, "webhook: set secret_file"),
        ({"backend": 'type = "slrum"'}, 'backends.hpc: needs type = "slurm", '),
        ({"backend": 'work_dir = "scratch"'}, "backends.hpc.work_dir: 'scratch' is a path on the"),
        (
            {"backend": 'workdir = "/x"'},
            "backends.hpc.workdir: unknown key; did you mean work_dir?",
        ),
        ({"backend": 'ssh = "-oProxyCommand=x"'}, "should be [user@]host[:port]"),
        ({"backend": 'ssh = "local"'}, "allow_unconfined = true"),
        ({"pool": 'backend = "hcp"'}, "there is no [backends.hcp]; did you mean hpc?"),
        ({"pool": 'labels = "a, b"'}, "pools.gpu.labels: 'a, b' is not one label"),
        ({"pool": "labels = []"}, "pools.gpu.labels: must not be empty"),
        ({"pool": 'scopes = ["acme/solvr"]'}, "did you mean acme/solver?"),
        ({"pool": 'max_lifetime = "6h"'}, "too short for one job; make it at least 6h6m"),
        ({"pool": 'hosts = ["n1"]'}, "Slurm chooses the node"),
        ({"pool": 'slurm = { gpu_type = "a100" }'}, "gpu_type needs a count"),
        ({"pool": "slurm = { memory = 64 }"}, "slurm.memory: should be a whole number with a unit"),
        ({"pool": 'slurm = { args = ["-t10"] }'}, "-t is not allowed: set max_lifetime"),
        ({"pool": 'slurm = { args = ["--mem 4G"] }'}, "as '--mem=4G'"),
        ({"pool": 'slurm = { args = ["exclusive"] }'}, "is not an option"),
        ({"pool": 'container = { engine = "apptainer", image = "ubuntu" }'}, "oras://"),
        ({"pool": 'container = { engine = "docker", image = "/a.sif" }'}, "takes an image's name"),
        ({"pool": 'container = { engine = "docker", image = "a", entrypoint = true }'}, '"token"'),
        ({"pool": 'job_containers = { engine = "docker", image = "a" }'}, "did you mean images?"),
        ({"pool": 'gpus = "all"'}, "Slurm needs a count"),
        ({"pool": 'gpus = "2"'}, "gpus: should be a whole number without quotes"),
        ({"pool": 'env = { "A B" = "c" }'}, "is not a variable's name"),
        ({"pool": "gpus =\u00a01"}, "non-breaking spaces"),
        ({"pool": "labels = [gpu]"}, "is not valid TOML: Invalid value (at line 13"),
    ],
)
def test_mistake_gets_one_line_with_its_key_and_fix(read, change, message):
    with pytest.raises(ConfigError) as caught:
        read(**change)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_all_mistakes_come_at_once_and_quote_no_secret(read):
    with pytest.raises(ConfigError) as caught:
        read(github='tokn = "ghp_oops"', pool="max_runners = 0")
    assert len(str(caught.value).splitlines()) == 3
    assert "ghp_" not in str(caught.value)


def test_environment_overrides_only_what_it_may(read, monkeypatch, tmp_path):
    for name, value in {
        "RUNNERD_GITHUB__TOKEN": "from-env",
        "RUNNERD_GITHUB__SCOPES": "a/b,c/d",
        "RUNNERD_WEBHOOK__LISTEN": "127.0.0.1:80",
        "RUNNERD_WEBHOOK__SECRET": "1234",
        "RUNNERD_STATE_DIR": "elsewhere",
        "RUNNERD_POOLS": "nonsense",
        "RUNNERD_ALLOCATION": "of a job that runs this",
    }.items():
        monkeypatch.setenv(name, value)
    config = read()
    assert config.github.credential.get_secret_value() == "from-env"
    assert [scope.name for scope in config.github.scopes] == ["a/b", "c/d"]
    assert config.webhook.key.get_secret_value() == "1234"
    assert config.state_dir == locate.state_dir(tmp_path / "config.toml") == tmp_path / "elsewhere"


def test_example_config_loads_with_its_options_on_or_off(read, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in (".config/runnerd/token", ".config/runnerd/webhook-secret", ".ssh/config"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    text = (ROOT / "config.example.toml").read_text()
    assert read(text).pools
    assert read(re.sub(r"(?m)^#(?=[a-z\[])", "", text)).webhook


def sections(base):
    return [found for kind in base.__subclasses__() for found in (kind, *sections(kind))]


def test_reference_has_every_key():
    text = (ROOT / "docs/configuration.md").read_text()
    keys = {
        field.validation_alias or key
        for section in [settings.Config, *sections(fields.Section)]
        # Other tests make sections of their own, and have runnerd make some for their plug-ins.
        if section.__module__.startswith("runnerd.") and "plugins" not in section.__module__
        for key, field in section.model_fields.items()
    }
    documented = set(re.findall(r"(?m)^\| `(\w+)`", text)) | set(re.findall(r"## `\[(\w+)", text))
    assert keys == documented


def test_all_mistakes_are_named_at_once():
    values = {
        "github": {"scopes": ["acme/a"], "token": "t", "poll_interval": 15},
        "backends": {"hpc": {"type": "slurn"}, "lab": {"type": "hosts", "hosts": "dgx"}},
        "pools": {
            "a": {"backend": "lap", "labels": "a", "max_runner": 1},
            "b": {"backend": "lab", "labels": "b", "min_idle": 9, "cancel_after_wait": True},
            "c": {"backend": "hpc", "labels": "c"},
        },
    }
    with pytest.raises(ConfigError) as refusal:
        build(values, "config.toml")
    lines = str(refusal.value).splitlines()[1:]
    ends = ['15m"', "slurm?", "max_runners?", "max_runners = 4", '"30m"', "did you mean lab?"]
    assert [line[-len(end) :] for line, end in zip(lines, ends, strict=True)] == ends


@pytest.mark.parametrize(
    "text", ["a = " + "[" * 40 + "]" * 40, "a = " + "[" * 9999, "a." * 400_000], ids=len
)
def test_config_past_the_limits_is_refused(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(ConfigError, match="more than 32 deep"):
        load(tmp_path / "config.toml")


@pytest.mark.parametrize(
    "pasted",
    [
        "acme/solver.git",
        "github.com/acme/solver",
        "https://github.com/acme/solver/actions/runs/1",
        "https://www.github.com/Acme/Solver/?tab=readme#usage",
        "ssh://git@github.com/acme/solver.git",
    ],
)
def test_pasted_address_names_its_repository(pasted):
    assert GitHub(scopes=pasted, token="t").scopes[0].name == "acme/solver"


def test_token_of_another_server_does_not_go_to_github_com():
    with pytest.raises(ValueError, match='set url = "https://ghe'):
        GitHub(scopes=["https://ghe.example/acme/solver"], token="t")


def test_tpu_config_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text("""
        github = { scopes = "acme/a", token = "t" }
        [pools.t]
        backend = "c"
        labels = "t"
        tpu = { accelerator_type = "a", runtime_version = "r" }
        [backends.c]
        type = "tpu"
        project = "p"
        zones = "z"
        service_account = "runner@p.example"
        default_credentials = true
    """)
    assert load(tmp_path / "config.toml").pools["t"].has_accelerators
    monkeypatch.setattr("runnerd.config.load.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"pip install 'runnerd\[tpu\]'"):
        load(tmp_path / "config.toml")
