"""Sends Python's file operations, and those of the native libraries that checkpoints go through, to an Overlay."""

import builtins
import errno
import functools
import io
import os
import posix
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from ddp_lab.recorder.imports import patch_module
from ddp_lab.recorder.sandbox.overlay import Overlay

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_READERS = ("stat", "access", "chdir", "statvfs", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr")
# Functions that open a file outside Python: the position and the name of the path, and whether they write.
_NATIVE: dict[str, list[tuple[str, int, str, bool | None]]] = {
    "torch.serialization": [("_open_zipfile_writer", 0, "name_or_buffer", True)],
    "torch.jit._serialization": [("save", 1, "f", True), ("load", 0, "f", False)],
    "torch.distributed.rendezvous": [("FileStore", 0, "file_name", True)],
    "torch": [("UntypedStorage.from_file", 0, "filename", False)],
    "safetensors": [("serialize_file", 1, "filename", True), ("safe_open", 0, "filename", False)],
    "sqlite3.dbapi2": [("connect", 0, "database", True)],
    "tokenizers": [("Tokenizer.save", 1, "path", True), ("Tokenizer.from_file", 0, "path", False)],
    "pyarrow": [("memory_map", 0, "path", False), ("input_stream", 0, "source", False)],
    "pyarrow.parquet": [("read_table", 0, "source", False), ("ParquetWriter.__init__", 1, "where", True)],
    "h5py": [("File.__init__", 1, "name", None)],  # None: by the mode that follows
}


def redirect(overlay: Overlay) -> None:
    files, open_file = _Files(overlay), io.open

    @functools.wraps(open_file)
    def open_in_overlay(*args: Any, **kwargs: Any) -> Any:
        return open_file(*args, **kwargs if len(args) > 7 or kwargs.get("opener") else kwargs | {"opener": opener})

    def opener(path: Any, flags: int) -> int:
        return files.open(path, flags, 0o666)

    builtins.open = io.open = open_in_overlay
    patches: dict[str, Any] = {name: files.at_place(getattr(posix, name), writes=False) for name in _READERS}
    patches |= {name: files.at_place(getattr(posix, name), writes=True) for name in _CHANGERS}
    patches |= {
        name: files.at_place(getattr(posix, name), writes=False, follow=False) for name in ("lstat", "readlink")
    }
    patches |= {
        name: getattr(files, name) for name in ("open", "listdir", "scandir", "mkdir", "rmdir", "symlink", "link")
    }
    patches |= {"remove": files.remove, "unlink": files.remove, "rename": files.rename, "replace": files.rename}
    for name, patch in patches.items():
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if getattr(os, name) in able:
                able.add(patch)
        setattr(os, name, patch)
    sys.path_hooks.insert(0, files.finder_of_new_folder)
    for module, functions in _NATIVE.items():
        patch_module(module, functools.partial(files.patch_native, functions))


class _Files:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def _name(self, path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str:
        path, dir_fd = ("", path) if isinstance(path, int) else (os.fsdecode(path), dir_fd)
        if dir_fd is not None:
            path = os.path.join(posix.readlink(f"/proc/self/fd/{dir_fd}"), path)
        if not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self._overlay.name_of(path, follow=follow)

    def _place(self, path: Any, dir_fd: int | None = None, *, writes: bool, follow: bool = True) -> str:
        name = self._name(path, dir_fd, follow=follow)
        return self._overlay.place_to_write(name, keep=True) if writes else self._overlay.place_of(name)

    def _new_place(self, path: Any, dir_fd: int | None) -> str:
        name = self._name(path, dir_fd)
        with suppress(FileNotFoundError):
            posix.lstat(self._overlay.place_of(name))
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        return self._overlay.place_to_write(name, keep=False)

    def at_place(self, function: Callable[..., Any], *, writes: bool, follow: bool = True) -> Callable[..., Any]:
        # A partial object does not become a method where a class keeps it, just as os's own functions do not.
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(path, int):
                follows = kwargs.get("follow_symlinks", follow)
                path = self._place(path, kwargs.pop("dir_fd", None), writes=writes, follow=follows)
            return function(path, *args, **kwargs)

        return functools.update_wrapper(functools.partial(call), function)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        name = self._name(path, dir_fd, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL))
        if flags & _WRITING:
            return posix.open(self._overlay.place_to_write(name, keep=not flags & os.O_TRUNC), flags, mode)
        return posix.open(self._overlay.place_of(name), flags, mode)

    def listdir(self, path: Any = ".") -> list[Any]:
        names = self._overlay.listdir(self._name("." if path is None else path, follow=True))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = ".") -> "_Entries":
        path = "." if path is None else path
        folder, shown = self._name(path, follow=True), "" if isinstance(path, int) else os.fspath(path)
        return _Entries([_Entry(name, os.path.join(shown, name), folder) for name in self.listdir(path)])

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        posix.mkdir(self._new_place(path, dir_fd), mode)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._name(path, dir_fd), folder=True)

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._name(path, dir_fd), folder=False)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self._overlay.rename(self._name(src, src_dir_fd), self._name(dst, dst_dir_fd))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, self._new_place(dst, dir_fd))

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None, **_: Any
    ) -> None:
        """To a copy, since a write through a link would change the real file."""
        source, target = self._place(src, src_dir_fd, writes=True), self._new_place(dst, dst_dir_fd)
        try:
            posix.link(source, target)
        except OSError:
            shutil.copyfile(source, target)

    def finder_of_new_folder(self, path: str) -> Any:
        """Code that the script has downloaded, as torch.hub does, can be imported."""
        with suppress(OSError):
            name = self._name(path or ".", follow=True)
            if not posix.access(name, os.F_OK) and os.path.isdir(name):
                return sys.path_hooks[-1](self._overlay.place_to_write(name, keep=True))
        raise ImportError("a folder for the ordinary finders")

    def patch_native(self, functions: list[tuple[str, int, str, bool | None]], module: ModuleType) -> None:
        for dotted, position, keyword, writes in functions:
            *owners, name = dotted.split(".")
            with suppress(AttributeError, TypeError):  # in another version; Landlock still refuses its writes
                owner = functools.reduce(getattr, owners, module)
                setattr(owner, name, self._native(getattr(owner, name), position, keyword, writes))

    def _native(self, function: Callable[..., Any], position: int, keyword: str, writes: bool | None) -> Any:
        @functools.wraps(function, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            key = position if position in given else keyword
            path, mode = given.get(key), given.get(position + 1, given.get("mode", "r"))
            if isinstance(path, str | os.PathLike) and not os.fspath(path).startswith((":memory:", "file:")):
                given[key] = self._place(path, writes=mode != "r" if writes is None else writes)
            positional = [given.pop(index) for index in range(len(args))]
            return function(*positional, **given)

        return call


class _Entry:
    """As os.DirEntry."""

    def __init__(self, name: Any, path: Any, folder: str) -> None:
        self.name, self.path, self._full = name, path, os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode(False))

    def is_junction(self) -> bool:
        return False

    def _mode(self, follow: bool) -> int:
        try:
            return self.stat(follow_symlinks=follow).st_mode
        except FileNotFoundError:
            return 0


class _Entries(Iterator[_Entry]):
    """As what os.scandir returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
