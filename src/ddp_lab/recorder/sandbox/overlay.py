"""A copy-on-write view of the file system, as overlayfs gives it where one may mount. Containers seldom allow that.

What is written to /a/b lands in ROOT/new/a/b. A real path that is removed gets a mark in ROOT/gone, which hides it
and all below it. All of that is on disk, so every rank has the same view.
"""

import errno
import hashlib
import os
import posix  # os's own functions, which stay unpatched here
import stat
from collections.abc import Sequence
from contextlib import suppress

_MOST_LINKS = 40


class Overlay:
    def __init__(self, root: str, free: Sequence[str]) -> None:
        """A path that begins with one of `free` is really written. `root` must be such a path."""
        self._new, self._gone, self._free = f"{root}/new", f"{root}/gone", tuple(free)
        for folder in (self._new, self._gone):
            os.makedirs(folder, exist_ok=True)

    def name_of(self, path: str, *, follow: bool = True) -> str:
        """The absolute path in this view, without links."""
        waiting, done, links = self._unmapped(os.path.join(os.getcwd(), path)).split("/")[::-1], "", 0
        while waiting:
            name = waiting.pop()
            if name in ("", ".", ".."):
                done = done.rpartition("/")[0] if name == ".." else done
                continue
            done = f"{done}/{name}"
            if done == "/proc":  # its links are the kernel's to follow
                return "/".join([done, *reversed(waiting)])
            if (follow or any(waiting)) and stat.S_ISLNK(_mode(place := self.place_of(done))):
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                target = self._unmapped(posix.readlink(place))
                done = "" if target.startswith("/") else done.rpartition("/")[0]
                waiting += target.split("/")[::-1]
        return done or "/"

    def place_of(self, name: str) -> str:
        """Where to read it. If it was removed, that is a place where nothing is."""
        if self.is_free(name):
            return name
        above = ""
        for part in filter(None, name.split("/")):
            above = f"{above}/{part}"
            own = _mode(self._new + above)
            if _mode(self._mark(above)) or (own and not (stat.S_ISDIR(own) and stat.S_ISDIR(_mode(above)))):
                return self._new + name
            if not own:  # nothing below it was changed
                break
        return name

    def place_to_write(self, name: str, *, keep: bool) -> str:
        """Where to write it. With `keep`, a copy of the real file is there."""
        if self.is_free(name) or (mode := _mode(place := self.place_of(name))) & 0o170000 in _SPECIAL:
            return name
        parent, own = os.path.dirname(name), self._new + name
        if not stat.S_ISDIR(_mode(self.place_of(parent))):
            raise _error(errno.ENOENT, name)
        self._make_folders(name if stat.S_ISDIR(mode) else parent)
        if mode and place != own and not stat.S_ISDIR(mode):
            _copy(place, own, contents=keep, replaces=False)
        return own

    def is_free(self, name: str) -> bool:
        return f"{name}/".startswith(self._free)

    def listdir(self, name: str) -> list[str]:
        names = posix.listdir(place := self.place_of(name))
        if place != name or self.is_free(name) or not _mode(self._new + name):
            return names
        kept = [each for each in names if not _mode(self._mark(os.path.join(name, each)))]
        return list(dict.fromkeys([*kept, *posix.listdir(self._new + name)]))

    def remove(self, name: str, *, folder: bool) -> None:
        mode = posix.lstat(self.place_of(name)).st_mode
        if stat.S_ISDIR(mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, name)
        if folder and self.listdir(name):
            raise _error(errno.ENOTEMPTY, name)
        own = name if self.is_free(name) else self._new + name
        if own != name and _mode(name):
            self._make_folders(os.path.dirname(name))  # which tells listdir to look for marks
            posix.close(posix.open(self._mark(name), os.O_WRONLY | os.O_CREAT, 0o666))
        with suppress(FileNotFoundError):
            (posix.rmdir if folder else posix.unlink)(own)

    def rename(self, source: str, target: str) -> None:
        """What is real is copied, and then hidden."""
        place = self.place_of(source)
        is_folder = stat.S_ISDIR(posix.lstat(place).st_mode)
        if source == target:
            return
        if target.startswith(f"{source}/"):
            raise _error(errno.EINVAL, target)
        if _mode(self.place_of(target)) and (is_folder or stat.S_ISDIR(_mode(self.place_of(target)))):
            self.remove(target, folder=is_folder)
        destination = self.place_to_write(target, keep=False)
        if self.is_free(source) or not _mode(source):
            try:
                posix.rename(place, destination)
                return
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        if is_folder:
            posix.mkdir(destination)
            for name in self.listdir(source):
                self.rename(f"{source}/{name}", f"{target}/{name}")
        else:
            _copy(place, destination, contents=True, replaces=True)
        self.remove(source, folder=is_folder)

    def _unmapped(self, path: str) -> str:
        return path.removeprefix(self._new) if path.startswith(f"{self._new}/") else path

    def _mark(self, name: str) -> str:
        return f"{self._gone}/{hashlib.sha256(os.fsencode(name)).hexdigest()}"

    def _make_folders(self, name: str) -> None:
        if not _mode(self._new + name):
            self._make_folders(os.path.dirname(name))
            with suppress(FileExistsError):
                posix.mkdir(self._new + name)


_SPECIAL = (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFSOCK)


def _mode(place: str) -> int:
    """0 if nothing is there."""
    try:
        return posix.lstat(place).st_mode
    except OSError:
        return 0


def _copy(source: str, target: str, *, contents: bool, replaces: bool) -> None:
    """The copy appears whole, since another rank may be reading. It may also hold a lock on a copy of its own."""
    draft, mode = f"{target}.{os.getpid()}.ddp_lab", _mode(source)
    if stat.S_ISLNK(mode):
        posix.symlink(posix.readlink(source), draft)
    else:
        writing = posix.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, stat.S_IMODE(mode))
        try:
            if contents:
                reading = posix.open(source, os.O_RDONLY)
                while os.sendfile(writing, reading, None, 2**30):
                    pass
                posix.close(reading)
        finally:
            posix.close(writing)
    if not replaces:
        with suppress(OSError):  # another rank was first, or the file system has no hard links
            posix.link(draft, target, follow_symlinks=False)
    if replaces or not _mode(target):
        posix.rename(draft, target)
    else:
        posix.unlink(draft)


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
