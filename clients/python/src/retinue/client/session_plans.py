"""The plans of the methods for sessions."""

import uuid
from typing import Unpack

from retinue.client.filters import Filters, filter_fields
from retinue.client.steps import Call, Pages, Plan
from retinue.v1.common_pb2 import Message, Task
from retinue.v1.session_pb2 import (
    DeleteSessionRequest,
    ForkSessionRequest,
    GetSessionRequest,
    ListMessagesRequest,
    ListSessionsRequest,
    ListTasksRequest,
    Session,
)


def get_session(session_id: str, *, principal: str = "") -> Plan[Session]:
    """Reads a session. Another principal's takes `inspect`."""
    found: Session = (yield Call("GetSession", GetSessionRequest(session_id=session_id, principal=principal))).session
    return found


def sessions(*, page_size: int = 100, **filters: Unpack[Filters]) -> Pages[Session]:
    """Yields the sessions that match every filter, and reads each page when iteration reaches it.

    They come in the order of their ids or, with a filter on their latest runs, newest first.
    """
    return Pages("ListSessions", ListSessionsRequest(page_size=page_size, **filter_fields(filters)), "sessions")


def messages(session_id: str, *, task_id: str = "", principal: str = "", page_size: int = 100) -> Plan[list[Message]]:
    """Lists the conversation of a session, or of one of its tasks, oldest first."""
    request = ListMessagesRequest(session_id=session_id, task_id=task_id, principal=principal, page_size=page_size)
    return Pages[Message]("ListMessages", request, "messages").all()


def tasks(session_id: str, *, principal: str = "", page_size: int = 100) -> Plan[list[Task]]:
    """Lists the tasks that a session's lead has started, oldest first."""
    request = ListTasksRequest(session_id=session_id, principal=principal, page_size=page_size)
    return Pages[Task]("ListTasks", request, "tasks").all()


def fork_session(session_id: str, new_session_id: str = "", *, before_run_id: str = "") -> Plan[Session]:
    """Copies a session, whole or up to the run of one of its messages, and returns the copy. Its id may be left out."""
    # If the server chose the id, a retry after a lost answer would make a second copy.
    new_session_id = new_session_id or f"fork_{uuid.uuid4().hex}"
    request = ForkSessionRequest(session_id=session_id, new_session_id=new_session_id, before_run_id=before_run_id)
    copy: Session = (yield Call("ForkSession", request)).session
    return copy


def delete_session(session_id: str, *, principal: str = "") -> Plan[None]:
    """Cancels a session's runs, and deletes them with its files and memory. Another principal's takes `admin`."""
    request = DeleteSessionRequest(session_id=session_id, principal=principal)
    yield Call("DeleteSession", request, repeat_code="SESSION_NOT_FOUND")
