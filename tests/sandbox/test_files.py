import asyncio
import os
import threading

import anyio
import pytest

from ditto_trio.contracts import PermissionDeniedError
from ditto_trio.sandbox import Sandbox, SandboxError, SandboxPolicy

pytestmark = pytest.mark.anyio


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work-other").mkdir()
    (tmp_path / "work-other/secret").write_text("secret")
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def sandbox(root):
    # Through a link, as a temporary folder is on macOS.
    (root.parent / "alias").symlink_to(root)
    return Sandbox(root.parent / "alias", SandboxPolicy(read=True, write=True))


async def test_reading_and_writing_each_need_their_permission(root):
    reader, writer = Sandbox(root, SandboxPolicy(read=True)), Sandbox(root, SandboxPolicy(write=True))
    await writer.write_text("a", "text")
    for denied in (lambda: reader.write_text("a", ""), lambda: writer.read_text("a"), writer.list_files):
        with pytest.raises(PermissionDeniedError):
            await denied()
    assert await reader.read_text("a") == "text"


async def test_text_is_exact_but_for_the_byte_order_mark(sandbox, root):
    await sandbox.write_text("a", "\ufeffé\r\n中\r")
    assert (root / "a").read_bytes() == "\ufeffé\r\n中\r".encode()
    assert await sandbox.read_text(root / "a") == "é\r\n中\r"


@pytest.mark.parametrize(
    "path", ["../work-other/secret", "{other}/secret", "file", "folder/secret", "folder/new", "loop/../file"]
)
async def test_no_path_leads_out_of_the_workspace(sandbox, root, path):
    other = root.parent / "work-other"
    (root / "file").symlink_to(other / "secret")
    (root / "folder").symlink_to(other)
    (root / "loop").symlink_to("loop")
    path = path.format(other=other)
    with pytest.raises(PermissionDeniedError, match="out of the workspace"):
        await sandbox.read_text(path)
    with pytest.raises(PermissionDeniedError, match="out of the workspace"):
        await sandbox.write_text(path, "changed")
    assert {file.name: file.read_text() for file in other.iterdir()} == {"secret": "secret"}


async def test_a_write_follows_an_inner_link_keeps_the_mode_and_refuses_a_dangling_link(sandbox, root):
    (root / "script").write_text("old and longer")
    (root / "script").chmod(0o750)
    (root / "link").symlink_to("script")
    (root / "dangling").symlink_to("absent")
    await sandbox.write_text("link", "new")
    assert ((root / "script").read_text(), (root / "script").stat().st_mode & 0o777) == ("new", 0o750)
    with pytest.raises(PermissionDeniedError, match="link to nothing"):
        await sandbox.write_text("dangling", "new")
    assert sorted(os.listdir(root)) == ["dangling", "link", "script"]


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("absent", "FILE_NOT_FOUND"),
        (".", "NOT_A_FILE"),
        ("fifo", "NOT_A_FILE"),
        ("latin", "NOT_UTF8"),
        ("large", "FILE_TOO_LARGE"),
        ("nul\0", "FILE_ERROR"),
    ],
)
async def test_a_file_that_cannot_be_read_is_named_with_a_code(sandbox, root, path, code):
    os.mkfifo(root / "fifo")
    (root / "latin").write_bytes(b"caf\xe9")
    (root / "large").touch()
    os.truncate(root / "large", 2**33)
    with pytest.raises(SandboxError) as raised:
        await sandbox.read_text(path)
    assert raised.value.code == code
    assert repr(path) in str(raised.value)


async def test_the_size_limit_is_inclusive(sandbox):
    await sandbox.write_text("a", "four")
    assert await sandbox.read_text("a", max_bytes=4) == "four"
    with pytest.raises(SandboxError, match="raise max_bytes"):
        await sandbox.read_text("a", max_bytes=3)


async def test_a_write_that_fails_or_is_cancelled_changes_nothing(sandbox, root, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    await sandbox.write_text("a", "old")
    os.mkfifo(root / "fifo")
    for path, text in [("new/a", "x"), ("fifo", "x"), ("a", "\ud800")]:
        with pytest.raises(SandboxError):
            await sandbox.write_text(path, text)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await sandbox.write_text("a", "new")
    monkeypatch.setattr(os, "replace", disk_full)
    with pytest.raises(SandboxError, match="No space"):
        await sandbox.write_text("a", "new")
    assert (sorted(os.listdir(root)), (root / "a").read_text()) == (["a", "fifo"], "old")


async def test_listing_is_sorted_deep_and_not_trapped_by_a_link_to_a_parent(sandbox, root):
    for name in ("b", "docs/deep/c", "docs/a", ".git/config"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "docs/up").symlink_to("..")
    assert await sandbox.list_files() == [".git/config", "b", "docs/a", "docs/deep/c"]
    assert await sandbox.list_files(exclude=[".*", "deep"]) == ["b", "docs/a"]
    assert await sandbox.list_files("docs/") == ["docs/a", "docs/deep/c"]
    with pytest.raises(SandboxError, match="Cannot list 'absent'"):
        await sandbox.list_files("absent", on_error=print)


async def test_a_subfolder_that_cannot_be_entered_is_never_lost_silently(sandbox, root, monkeypatch):
    (root / "a").touch()
    (root / "locked").mkdir()
    (root / "outside").symlink_to(root.parent / "work-other")
    real = os.scandir

    # A mode would not stop root, which CI may be.
    def scandir(path):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    errors = []
    assert await sandbox.list_files(on_error=errors.append) == ["a"]
    assert sorted(error.code for error in errors) == ["FILE_ERROR", "PERMISSION_DENIED"]
    with pytest.raises(SandboxError, match="Cannot list 'locked': Permission denied"):
        await sandbox.list_files(exclude=["outside"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_native_cancel_wins_over_a_write_that_fails_meanwhile(sandbox, monkeypatch):
    started, cancelled = anyio.Event(), threading.Event()

    def disk_full(*_):
        anyio.from_thread.run_sync(started.set)
        cancelled.wait()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", disk_full)
    task = asyncio.create_task(sandbox.write_text("a", "new"))
    await started.wait()
    task.cancel()
    cancelled.set()
    await asyncio.wait([task])
    assert task.cancelled()
