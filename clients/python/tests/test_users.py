import pytest

from retinue import RetinueError
from support import ECHO, call


def test_a_user_has_a_session_and_notes_until_they_are_deleted(mesh, connect):
    script = {"lead": [call("remember_notes", text="likes tea"), ECHO]}
    client = connect(mesh.serve(script, {"lead": {"memory": {"notes": {"scope": "user"}}}}))
    assert client.run("lead", "Hi.", user="ann", session_id="s").user == "ann"
    client.run("lead", "Hi.", user="bob")
    with pytest.raises(RetinueError, match="PERMISSION_DENIED"):
        client.run("lead", "Hi.", user="bob", session_id="s")
    assert [note.text for note in client.memories(user="ann")] == ["likes tea"]

    deleted = client.delete_user("ann")
    assert (deleted.deleted_runs, deleted.deleted_memories) == (1, 1)
    assert [note.user for note in client.memories(scope="user")] == ["bob"]
    assert client.delete_memories(user="bob") == 1


def test_a_function_writes_the_instructions_for_a_user(ext, launch):
    seen = []

    @ext.instructions
    def brief(request, context):
        seen.append((context.user, context.metadata, request.date))
        return f"Serve {context.user}." if context.user else 42

    client = launch({"lead": [ECHO]}, {"lead": {"instructions_template": {"extension": "ops/brief"}}})
    run = client.run("lead", "Hi.", user="ann", metadata={"plan": "gold"})
    assert not run.HasField("error")
    assert seen == [("ann", {"plan": "gold"}, run.created_at.ToJsonString()[:10])]
    assert "must return text" in client.run("lead", "Hi.").error.message
