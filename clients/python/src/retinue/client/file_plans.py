"""The plans of the methods for files."""

from retinue.client.steps import Call, Collect, Pages, Plan
from retinue.files import FileSource, to_file
from retinue.v1.common_pb2 import File
from retinue.v1.file_pb2 import DeleteUploadRequest, DownloadFileRequest, ListFilesRequest, UploadFileRequest


def upload(file: FileSource, *, user: str = "") -> Plan[File]:
    """Stores a file for a day, and returns what `files=` takes in its place. `user` lets `delete_user` find it."""
    stored: File = (yield Call("UploadFile", UploadFileRequest(file=to_file(file), user=user))).file
    return stored


def delete_upload(file: File | str, *, user: str = "") -> Plan[None]:
    """Gives up an upload, or the one with this id, that no run has used. `user` is the one it was uploaded for."""
    yield Call("DeleteUpload", DeleteUploadRequest(id=file.id if isinstance(file, File) else file, user=user))


def download(file: File | str = "", *, run_id: str = "", path: str = "") -> Plan[File]:
    """Returns a file with its `data`: a `File`, the one with this id, or the one at `path` in a run's workspace.

    Another principal's file needs the `run_id` of a run that has it.
    """
    file_id = file.id if isinstance(file, File) else file
    pieces = yield Collect("DownloadFile", DownloadFileRequest(id=file_id, run_id=run_id, path=path))
    found: File = pieces[0].file
    found.data = b"".join(piece.data for piece in pieces)
    # An id names only the bytes, which may be stored under several names.
    if isinstance(file, File) and file.name:
        found.name = file.name
        found.path = file.path
    return found


def files(run_id: str, *, page_size: int = 100) -> Plan[list[File]]:
    """Lists the files of a run's messages and results, then those of its workspace, which have a `path`."""
    return Pages[File]("ListFiles", ListFilesRequest(run_id=run_id, page_size=page_size), "files").all()
