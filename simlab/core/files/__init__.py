"""Every file that simlab reads or writes goes through here. docs/formats.md says what users can rely on.

Read with `lines`, `read_text` or `read_toml`, and call `note_input` before another library opens a user's file. Write
a file with `atomic` or `write_text`, and a folder with `OutputFolder`. Decorate a function that both reads and writes
with `guarded()`, and let it `reserve` its outputs before any long work. The command line does both for every command.
"""

from simlab.core.files.folder import OutputFolder, sha256
from simlab.core.files.guard import (
    PathLike,
    current_operation,
    guarded,
    note_checkpoint,
    note_input,
    plain_name,
    same_file,
    several,
    tagged,
    unwatched,
)
from simlab.core.files.output import (
    atomic,
    is_stdout,
    is_stream,
    reserve,
    scratch_folder,
    write_bytes,
    write_text,
    writing,
    writing_scratch,
)
from simlab.core.files.text import head, lines, read_bytes, read_text, read_toml, reading

__all__ = [
    "OutputFolder", "PathLike", "atomic", "current_operation", "guarded", "head", "is_stdout", "is_stream", "lines",
    "note_checkpoint", "note_input", "plain_name", "read_bytes", "read_text", "read_toml", "reading", "reserve",
    "same_file", "scratch_folder", "several", "sha256", "tagged", "unwatched", "write_bytes", "write_text",
    "writing", "writing_scratch",
]  # fmt: skip
