"""The plans of a session's handle."""

from dataclasses import dataclass
from typing import Unpack

from retinue.client import plans, session_plans
from retinue.client.cursor import Cursor
from retinue.client.options import MessageOptions, RunOptions, SessionOptions, refuse_unknown
from retinue.client.steps import Plan
from retinue.v1.common_pb2 import Message, Task
from retinue.v1.run_pb2 import Run
from retinue.v1.session_pb2 import Session


@dataclass(frozen=True)
class BoundSession:
    """A session's id, with the agent and the options that its runs share."""

    id: str
    agent: str
    defaults: SessionOptions

    def __post_init__(self) -> None:
        # With an empty id, each run would start a conversation of its own.
        if not self.id:
            raise ValueError("a session needs an id")
        refuse_unknown("session options", self.defaults, SessionOptions.__optional_keys__)

    def run(
        self,
        input: str = "",
        *,
        include_messages: bool = False,
        timeout: float | None = None,
        **options: Unpack[MessageOptions],
    ) -> Plan[Run]:
        """Starts a run in this session, and returns it once it is done or paused."""
        return plans.run(self.agent, input, include_messages=include_messages, timeout=timeout, **self._with(options))

    def start(self, input: str = "", **options: Unpack[MessageOptions]) -> Plan[Run]:
        """Starts a run in this session, and returns it as soon as it is stored."""
        return plans.start(self.agent, input, **self._with(options))

    def stream(self, input: str = "", *, timeout: float | None = None, **options: Unpack[MessageOptions]) -> Cursor:
        """Starts a run in this session when iteration begins, and yields its events until it is done."""
        return plans.stream(self.agent, input, timeout=timeout, **self._with(options))

    def get(self) -> Plan[Session]:
        """Reads the session as it stands."""
        return session_plans.get_session(self.id)

    def messages(self, *, task_id: str = "") -> Plan[list[Message]]:
        """Lists the conversation of the session, or of one of its tasks, oldest first."""
        return session_plans.messages(self.id, task_id=task_id)

    def tasks(self) -> Plan[list[Task]]:
        """Lists the tasks that the session's lead has started, oldest first."""
        return session_plans.tasks(self.id)

    def delete(self) -> Plan[None]:
        """Cancels the session's runs, and deletes them with its files and memory."""
        return session_plans.delete_session(self.id)

    def _with(self, options: MessageOptions) -> RunOptions:
        refuse_unknown("run options", options, MessageOptions.__optional_keys__)
        return {**self.defaults, **options, "session_id": self.id}
