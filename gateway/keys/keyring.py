"""The API keys that are valid now, from all three options, and the team of each."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from gateway.errors import StartupError
from gateway.keys.entries import LINE_ENDS, digests_of_words, parse_key_file
from gateway.keys.teams_file import parse_teams
from gateway.keys.watched_file import WatchedFile
from gateway.team import Team, owner_of_team

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1


class _Tables:
    """One version of the keys. It is made in a thread, and takes effect whole."""

    def __init__(
        self, lone_keys: Iterable[str], teams: Sequence[Team], spellings: Mapping[str, str]
    ) -> None:
        self.members = {digest: team for team in teams for digest in team.keys}
        for listed in [digest for digest in self.members if digest in spellings]:
            self.members.setdefault(spellings[listed], self.members.pop(listed))
        lone_keys = (spellings.get(key, key) for key in lone_keys)
        self.lone = {key: Team.of_key(key) for key in lone_keys if key not in self.members}
        self.by_owner = {team.owner: team for team in (*teams, *self.lone.values())}
        self.by_name = {team.name: team for team in self.by_owner.values()}


class Keyring:
    """Finds a key's team. A key that `--teams` lists is that team's, wherever else it is given."""

    def __init__(
        self, keys: Sequence[str] = (), key_file: Path | None = None, teams: Path | None = None
    ) -> None:
        try:
            self._fixed = digests_of_words(keys)
        except ValueError as error:
            raise StartupError(f"--api-key (or TOKENWIRE_API_KEY): {error}") from None
        self._key_file = WatchedFile(key_file, parse_key_file) if key_file else None
        self._teams_file = WatchedFile(teams, parse_teams) if teams else None
        if self._key_file and not self._key_file.value and not teams:
            raise StartupError(f"{key_file} holds no key")
        files = {"api-key-file": self._key_file, "teams": self._teams_file}
        self.files: dict[str, WatchedFile[Any]] = {name: f for name, f in files.items() if f}
        """By the name of the option."""
        self.is_required = bool(keys or self.files)
        """Requests need a key. That never changes, even if no key is left."""
        self.watchers: list[Callable[[], None]] = []
        """Each is called after a change."""
        self._spellings: dict[str, str] = {}
        """What `_respell` has learned, so that no change to a file has those keys join anew."""
        self._tables = self._make_tables()
        self._warn_if_empty()

    @property
    def teams(self) -> dict[str, Team]:
        """By owner."""
        return self._tables.by_owner

    @property
    def members(self) -> dict[str, Team]:
        """By digest, the keys that `--teams` lists."""
        return self._tables.members

    @property
    def lone(self) -> dict[str, Team]:
        """By digest, the other keys."""
        return self._tables.lone

    @property
    def may_have_several_teams(self) -> bool:
        """Now, or after a change to a file."""
        return bool(self.files) or len(self.teams) > 1

    def owner_named(self, name: str) -> str:
        """Also of a team that has left the file, as what it stored may still be there."""
        team = self._tables.by_name.get(name)
        return team.owner if team else owner_of_team(name)

    def find(self, key: bytes) -> Team | None:
        """A look-up's time can tell only of digests, from which no key can be found."""
        digests = [sha256(key + end).hexdigest() for end in LINE_ENDS]
        for table in (self._tables.members, self._tables.lone):
            for digest in digests:
                if team := table.get(digest):
                    return team if digest is digests[0] else self._respell(digest, digests[0])
        return None

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.find(key.encode()) is not None

    async def watch(self) -> None:
        """Follow the files until this is cancelled."""
        while self.files:
            await asyncio.sleep(_LOOK_SECONDS)
            try:
                await self.refresh()
            except Exception:
                log.exception("The files of keys could not be checked.")

    async def refresh(self) -> None:
        """Take one look at each file."""
        if tables := await asyncio.to_thread(self._look):
            self._tables = tables
            self._tell_watchers()
            counts = len(tables.members) + len(tables.lone), len(tables.by_owner)
            log.info("The keys have changed. Keys now in force: %d. Teams: %d.", *counts)
            self._warn_if_empty()

    def _respell(self, listed: str, digest: str) -> Team:
        """Only a request tells the true digest of a key that is listed with a line end.

        What the key has stored lies under the true one.
        """
        tables, self._spellings[listed] = self._tables, digest
        if team := tables.members.pop(listed, None):
            tables.members[digest] = team
        else:
            del tables.by_owner[listed]
            tables.by_name.pop(tables.lone.pop(listed).name, None)
            team = Team.of_key(digest)
            tables.lone[digest] = tables.by_owner[digest] = tables.by_name[team.name] = team
        self._tell_watchers()
        return team

    def _tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()

    def _look(self) -> _Tables | None:
        changes = [file.look() for file in self.files.values()]
        return self._make_tables() if any(changes) else None

    def _make_tables(self) -> _Tables:
        from_file = self._key_file.value if self._key_file else []
        teams = self._teams_file.value if self._teams_file else []
        return _Tables([*self._fixed, *from_file], teams, self._spellings)

    def _warn_if_empty(self) -> None:
        if self.is_required and not (self._tables.members or self._tables.lone):
            log.warning("There is no API key, so every request that needs one is refused.")
