"""What the files of keys may say, and how changes to them take effect."""

import asyncio
import os

import pytest

from gateway.errors import StartupError
from gateway.keys.keyring import Keyring
from gateway.team import Team, owner_of_team
from tests.support.teams import digest, write_teams

SECRET = "sk-s3cret"
GOOD = f'# ours\n[a]\nkeys = [\n  "one",\n  "{SECRET}",\n]\n\n'


@pytest.fixture
def path(tmp_path):
    return write_teams(tmp_path / "teams.toml", a=["old"])


def look(keyring, times=2):
    async def run():
        for _ in range(times):
            await keyring.refresh()

    asyncio.run(run())


def name_of(keyring, key):
    team = keyring.find(key.encode())
    return team and team.name


def test_every_field_is_read_from_a_file_that_windows_saved(path):
    fields = 'models = ["m"]\ntokens_per_minute = 1e6\nrequests_per_minute = 1_000\n'
    text = f'["R & D"]\nkeys = [" k "]\n{fields}max_streams = 4\nweight = 3\n'
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert Keyring(teams=path).find(b"k") == Team(
        name="R & D", owner=owner_of_team("R & D"), keys=frozenset({digest("k")}),
        models=frozenset({"m"}), tokens_per_minute=10**6, requests_per_minute=1000, max_streams=4,
        weight=3,
    )  # fmt: skip


def test_the_owner_of_a_team_never_changes():
    assert owner_of_team("a") == "0cd6181f4a312ba85804dea84f08a6f8ab7521313b417f22ff993ee383f24c38"


@pytest.mark.parametrize(
    "entry",
    [
        f"sha256:{digest('k')}",
        f"SHA256:{digest('k').upper()}",
        f"sha256:{digest('k')}  -",
        "sha256:" + digest("k\n") + " *-",
        "sha256:" + digest("k\r\n"),
    ],
)
def test_a_digest_stands_for_its_key_in_every_source(path, tmp_path, entry):
    (tmp_path / "keys").write_text(f"{entry}  # Ann's\n")
    write_teams(path, a=[entry])
    lone = Keyring(entry.split()), Keyring(key_file=tmp_path / "keys")
    assert [keyring.find(b"k").owner for keyring in lone] == [digest("k")] * 2
    assert [[*keyring.teams] for keyring in lone] == [[digest("k")]] * 2
    in_team = Keyring(["k"], teams=path)
    assert name_of(in_team, "k") == "a"
    for wrong in (entry, entry[7:71], "-", "*-", ""):
        assert not any(wrong in keyring for keyring in (*lone, in_team))


@pytest.mark.parametrize(
    ("more", "line", "reason"),
    [
        (f"[b]\nkeys = [{SECRET}]", 9, "not valid TOML"),
        (f'[b]\nkeys = [\n"{SECRET}",\n\n', 10, "not valid TOML"),
        (f'["{SECRET}"]\n["{SECRET}"]', 9, "not valid TOML"),
        (f'[b]\nkeys = [\n"two",\n"sha256:{digest(SECRET)}"]', 11, "another team too, on line 5"),
        (f'[b]\nkeys = [\n"two",\n"sha256:{SECRET}",\n"three"]', 11, "64 hex digits"),
        (f'[b]\nkeys = ["sha256:{digest("")}"]', 9, "digest of an empty key"),
        ('[b]\nkeys = [" "]', 9, "a key is empty"),
        (f'[b]\nkeys = "{SECRET}"', 9, "keys must be a list"),
        ('[b]\nkeys = [\n"two",\n12345]', 11, "keys must be a list"),
        (
            "[b] # [\nmodels = ['#[', '''\n]''']\n'keys' = [ # ,\n'two', [\n1]]",
            12,
            "must be a list",
        ),
        ("[b]\nweight = 2", 8, "has no keys"),
        ("max_stream = 2\nweight = 1", 8, "the nearest is max_streams"),
        (f"{SECRET} = true", 8, "unknown field"),
        ('max_streams = "2"', 8, "whole number"),
        ("max_streams = true", 8, "whole number"),
        ("tokens_per_minute = 0", 8, "whole number"),
        ("requests_per_minute = 1.5", 8, "whole number"),
        ("weight = nan", 8, "weight must be"),
        ("[teams.b]\nkeys = []", 8, "do not nest"),
        ("[[b]]\nkeys = []", 8, "a team is a table"),
        ('[""]\nkeys = []', 8, "name has 1 to 64"),
        ("[key-0123abcd]\nkeys = []", 8, "kept for keys"),
    ],
)
def test_a_fault_is_told_once_by_line_and_changes_nothing(path, caplog, more, line, reason):
    keyring = Keyring(teams=path)
    path.write_text(GOOD + more)
    look(keyring, 4)
    (logged,) = caplog.messages
    assert logged.startswith(f"{path}, line {line}: ") and reason in logged and SECRET not in logged
    assert "old" in keyring and "one" not in keyring and not keyring.files["teams"].is_ok
    with pytest.raises(StartupError) as caught:
        Keyring(teams=path)
    assert logged.startswith(f"{caught.value}. ")

    path.write_text(GOOD)
    look(keyring)
    assert "one" in keyring and "old" not in keyring and keyring.files["teams"].is_ok


def test_a_bad_digest_is_refused_in_the_other_sources(tmp_path):
    (tmp_path / "keys").write_text("good\n\nsha256:abc\n")
    with pytest.raises(StartupError, match="keys, line 3: sha256: must"):
        Keyring(key_file=tmp_path / "keys")
    with pytest.raises(StartupError, match=r"--api-key .* 64 hex digits"):
        Keyring(["sha256:abc"])


@pytest.mark.parametrize("option", ["teams", "key_file"])
@pytest.mark.parametrize("data", [None, b"", b" \n", b"\0" * 9, "k".encode("utf-16")])
def test_a_file_that_is_missing_or_empty_or_no_text_leaves_the_old_one(path, option, data):
    if option == "key_file":
        path.write_text("old")
    keyring = Keyring(**{option: path})
    path.unlink() if data is None else path.write_bytes(data)
    look(keyring)
    assert "old" in keyring and [file.is_ok for file in keyring.files.values()] == [False]


def test_half_of_a_file_never_counts_though_it_is_valid(path):
    path.write_text("old\n")
    keyring = Keyring(key_file=path)
    for text in ("n", "ne", "new\n"):
        path.write_text(text)
        look(keyring, 1)
        assert [*keyring.teams] == [digest("old")]
    look(keyring, 1)
    assert [*keyring.teams] == [digest("new")]


def test_a_change_is_seen_whatever_the_time_and_size(path):
    keyring, before = Keyring(teams=path), path.stat()
    write_teams(path, a=["new"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    look(keyring)
    assert (name_of(keyring, "new"), name_of(keyring, "old")) == ("a", None)

    write_teams(path.with_suffix(".swp"), b=["new"]).replace(path)
    look(keyring)
    assert name_of(keyring, "new") == "b"


def test_a_secret_is_followed_when_kubernetes_swaps_it(tmp_path):
    def publish(version):
        (tmp_path / version).mkdir()
        write_teams(tmp_path / version / "teams.toml", a=[version])
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("first")
    (tmp_path / "teams.toml").symlink_to("..data/teams.toml")
    keyring = Keyring(teams=tmp_path / "teams.toml")
    publish("second")
    look(keyring)
    assert "second" in keyring and "first" not in keyring


def test_a_broken_file_does_not_hold_up_the_other(path, tmp_path):
    (tmp_path / "keys").write_text("first")
    keyring = Keyring(["fixed"], tmp_path / "keys", path)
    path.write_text("[")
    (tmp_path / "keys").write_text("second")
    look(keyring)
    assert [key for key in ("fixed", "old", "first", "second") if key not in keyring] == ["first"]
