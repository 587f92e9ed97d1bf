"""A FUSE file system with the rules of a mounted bucket: `RULES STORE MOUNT_POINT`.

"gcsfuse" cannot rename a folder. "mountpoint" can rename nothing, and takes a file once, from its
start. "no_delete" is Mountpoint without --allow-delete. `STORE.reads` lists each file opened to
be read.
"""

import errno
import os
import sys

import mfusepy as fuse


class Bucket(fuse.Operations):
    use_ns = True

    def __init__(self, rules, store):
        self._rules, self._store = rules, store
        self._writes_once = rules != "gcsfuse"

    def getattr(self, path, fh=None):
        found = os.lstat(self._store + path)
        sizes = {name: getattr(found, name) for name in ("st_mode", "st_size", "st_nlink")}
        return {**sizes, "st_mtime": found.st_mtime_ns}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self._store + path)]

    def mkdir(self, path, mode):
        os.mkdir(self._store + path, mode)

    def rmdir(self, path):
        os.rmdir(self._store + path)

    def unlink(self, path):
        if self._rules == "no_delete":
            raise fuse.FuseOSError(errno.EPERM)
        os.unlink(self._store + path)

    def rename(self, old, new):
        if self._writes_once:
            raise fuse.FuseOSError(errno.ENOSYS)
        if os.path.isdir(self._store + old) and os.listdir(self._store + old):
            raise fuse.FuseOSError(errno.EMFILE)
        os.rename(self._store + old, self._store + new)

    def create(self, path, mode, flags=None):
        return os.open(self._store + path, os.O_RDWR | os.O_CREAT, mode)

    def open(self, path, flags):
        if flags & os.O_ACCMODE == os.O_RDONLY:
            with open(f"{self._store}.reads", "a") as log:
                print(path, file=log)
        elif self._writes_once:
            raise fuse.FuseOSError(errno.EPERM)
        return os.open(self._store + path, flags)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        if self._writes_once and offset != os.fstat(fh).st_size:
            raise fuse.FuseOSError(errno.EINVAL)
        return os.pwrite(fh, data, offset)

    def truncate(self, path, length, fh=None):
        if self._writes_once and length != os.path.getsize(self._store + path):
            raise fuse.FuseOSError(errno.EPERM)
        os.truncate(self._store + path, length)

    def release(self, path, fh):
        os.close(fh)


if __name__ == "__main__":
    rules, store, mount_point = sys.argv[1:]
    fuse.FUSE(Bucket(rules, store), mount_point, foreground=True, nothreads=True, hard_remove=True)
