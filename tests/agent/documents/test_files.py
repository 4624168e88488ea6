"""`/v1/files` and file parts, through the official SDK: two members on a real mesh, whose model repeats its prompt."""

import asyncio
import base64
import contextlib
import errno
import json
import random
import socket
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai
import pytest
import uvicorn
from reportlab.lib.pdfencrypt import StandardEncryption

from baton_agent.api.caller import identified
from baton_agent.api.files import FileApi
from baton_agent.api.openai import create_app
from baton_agent.api.server import listen, url_of
from baton_agent.documents import files, shelf
from baton_agent.documents.files import Files
from baton_agent.documents.shelf import Shelf
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.roster import Role
from baton_agent.mesh.streams import StreamError
from baton_agent.node.folder import StateFolder
from baton_agent.state.contents import purge
from baton_contract import worker_pb2 as pb
from tests.agent.mesh import cluster as meshes
from tests.harness import wait_for
from tests.worker.documents.making import drawn

FORM = {"Content-Type": "multipart/form-data; boundary=X"}
FILE_PART = b'--X\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\n'
PURPOSE_PART = b'\r\n--X\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nuser_data\r\n'


class Parrot:
    name, created, parallel = "parrot", 0, 1

    def deployed(self):
        return [self]

    async def generate(self, request):
        yield pb.GenerateEvent(accepted=pb.Accepted(prompt=[1]))
        yield pb.GenerateEvent(delta=pb.Delta(text=request.conversation.messages[-1].content))
        yield pb.GenerateEvent(finished=pb.Finished(reason=pb.Finished.REASON_STOP))


class Rig:
    """Its event loop has a thread of its own. A request's key is taken for its caller's id."""

    def __init__(self, root):
        self.root, self.meshes, self.members = root, meshes.Cluster(root), {}
        self.revoked = set()
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(60)

    async def start(self, name):
        first = next(iter(self.members.values()), None)
        joins = first and not (self.root / name).exists()
        mesh = await (self.meshes.add(first.mesh, name) if joins else self.meshes.start(name))
        state = StateFolder(self.root / name)
        cluster, listener = Cluster(mesh, state.root / "names"), listen("127.0.0.1:0")
        app = create_app(Parrot(), FileApi(Files(cluster, state, self.revoked.__contains__)))

        async def keyed(scope, receive, send):
            key = dict(scope["headers"])[b"authorization"].decode().split()[1]
            await identified(app, key)(scope, receive, send)

        server = uvicorn.Server(uvicorn.Config(keyed, lifespan="off", log_config=None, interface="asgi3"))
        life, serving = asyncio.create_task(cluster.run()), asyncio.create_task(server.serve([listener]))
        self.members[name] = SimpleNamespace(
            mesh=mesh, cluster=cluster, state=state, url=url_of(listener), server=server, life=life, serving=serving
        )

    async def stop(self, name):
        member = self.members.pop(name)
        member.server.should_exit = member.server.force_exit = True
        await member.serving
        member.life.cancel()
        await member.cluster.leave()
        await self.meshes.stop(member.mesh)

    async def close(self):
        for name in list(self.members):
            await self.stop(name)
        await self.meshes.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("files"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_TIDY_S", 0.1)
        rig.run(rig.start("a")), rig.run(rig.start("b"))
        yield rig
    rig.run(rig.close())
    rig.loop.call_soon_threadsafe(rig.loop.stop)


@pytest.fixture(scope="module")
def web():
    with httpx.Client(trust_env=False, timeout=60) as web:
        yield web


@pytest.fixture
def key(request):
    return f"key-{hash(request.node.name)}"


@pytest.fixture
def client(rig, key):
    """A client of one member, with a key that no other test has."""
    with openai.DefaultHttpxClient(trust_env=False, verify=False) as http:
        yield lambda name="a", key=key: openai.OpenAI(
            base_url=f"{rig.members[name].url}/v1", api_key=key, max_retries=0, http_client=http
        )


def upload(client, content=b"Some text", name="a.txt", purpose="user_data", **more):
    return client.files.create(file=(name, content), purpose=purpose, **more)


def ask(client, **file):
    content = [{"type": "file", "file": file}, {"type": "text", "text": "What is it?"}]
    reply = client.chat.completions.create(model="parrot", messages=[{"role": "user", "content": content}])
    return reply.choices[0].message.content


@contextlib.contextmanager
def refused(status, code, words=None):
    with pytest.raises(openai.APIStatusError, match=words) as caught:
        yield
    assert (caught.value.status_code, caught.value.code) == (status, code)


def on_disk(rig):
    return set(rig.members["a"].state.uploads.glob("*"))


def test_a_file_that_one_member_took_is_read_and_deleted_through_another(rig, client):
    content = random.Random(0).randbytes(1_500_000) + b"\r\n--"
    before, made = on_disk(rig), upload(client("a"), content, "données 猫.bin", "fine-tune")
    assert (made.bytes, made.filename, made.purpose) == (len(content), "données 猫.bin", "fine-tune")
    assert client("b").files.wait_for_processing(made.id) == made
    assert client("b").files.content(made.id).read() == content
    assert client("b").files.delete(made.id).deleted
    assert on_disk(rig) == before
    with refused(404, "file_not_found"):
        client("a").files.retrieve(made.id)


def test_a_list_pages_through_every_members_files_even_as_they_are_deleted(client):
    ids = [upload(client(name), purpose=purpose).id for name in "aba" for purpose in ("user_data", "fine-tune")]
    assert [file.id for file in client().files.list(limit=4)] == ids[::-1]
    assert [file.id for file in client("b").files.list(limit=1, order="asc", purpose="fine-tune")] == ids[1::2]
    assert [client().files.delete(file.id).id for file in client().files.list(limit=2)] == ids[::-1]
    assert not list(client().files.list())


@pytest.mark.parametrize("member", ["a", "b"])
def test_another_key_cannot_see_read_use_or_delete_a_file(client, member):
    made, other = upload(client()), client(member, "another")
    assert not list(other.files.list())
    for attempt in (other.files.retrieve, other.files.content, other.files.delete, lambda id: ask(other, file_id=id)):
        with refused(404, "file_not_found"):
            attempt(made.id)
    assert client().files.retrieve(made.id) == made


def test_a_document_reaches_the_model_as_text_inline_or_by_its_id_on_any_member(client):
    document = drawn("The café opens at nine.")
    expected = '<document name="hours.pdf">\nThe café opens at nine.\n</document>\nWhat is it?'
    inline = f"data:application/pdf;base64,{base64.b64encode(document).decode()}"
    assert ask(client("b"), file_id=upload(client("a"), document, "hours.pdf").id) == expected
    assert ask(client("a"), filename="hours.pdf", file_data=inline) == expected


def test_a_document_that_cannot_be_read_is_refused_with_its_name(client):
    made = upload(client("b"), drawn("Secret", encrypt=StandardEncryption("word")), "pay.pdf")
    with refused(400, "document_encrypted", '"pay.pdf" is encrypted'):
        ask(client("a"), file_id=made.id)


def test_a_file_on_a_member_that_is_away_says_so_and_is_there_when_it_returns(rig, client):
    rig.run(rig.start("c"))
    made, first = upload(client("c")), rig.members["a"].cluster
    wait_for(lambda: list(client("a").files.list()) == [made])
    node = rig.members["c"].mesh.node.id
    rig.run(rig.stop("c"))
    wait_for(lambda: first.absence(node))
    with refused(503, "file_unavailable", "kept on c, which cannot serve it now"):
        ask(client("a"), file_id=made.id)
    assert client("a").files.list().nodes_away == ["c"]
    rig.run(rig.start("c"))
    assert client("c").files.content(made.id).read() == b"Some text"


def test_a_compute_node_is_told_nothing(rig, client, key):
    async def pry(made):
        holder = rig.members["a"].mesh
        compute = await rig.meshes.add(holder, "compute", Role.COMPUTE)
        for call in (files._LIST, files._DESCRIBE, files._DELETE, files._EXTRACT, SimpleNamespace(name=files._CONTENT)):
            with pytest.raises(StreamError, match="a compute node, which may not use"):
                await meshes.ask(compute, holder, json.dumps({"owner": key, "stem": made.id[5:33]}).encode(), call.name)

    rig.run(pry(upload(client())))


@pytest.mark.parametrize(
    ("limit", "value", "status", "code"),
    [
        ("MAX_FILE_BYTES", 150, 413, "file_too_large"),
        ("MAX_OWNER_BYTES", 250, 413, "file_quota_exceeded"),
        ("MAX_OWNER_FILES", 1, 413, "file_quota_exceeded"),
        ("SPARE_DISK_BYTES", 2**62, 507, "disk_full"),
    ],
)
def test_an_upload_past_a_limit_is_refused_and_leaves_nothing(rig, client, monkeypatch, limit, value, status, code):
    made, before = upload(client(), bytes(100)), on_disk(rig)
    monkeypatch.setattr(shelf, limit, value)
    with refused(status, code):
        upload(client(), bytes(200))
    assert on_disk(rig) == before
    if code == "file_quota_exceeded":
        client().files.delete(made.id)
        assert upload(client(), bytes(200)).bytes == 200


def test_a_disk_that_fills_as_the_record_is_written_leaves_nothing(rig, client, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = on_disk(rig)
    monkeypatch.setattr(shelf, "replace_file", full)
    with refused(507, "disk_full", "No space left"):
        upload(client())
    assert (on_disk(rig), list(client().files.list())) == (before, [])


@contextlib.contextmanager
def begun(rig, key, length):
    url = urlsplit(rig.members["a"].url)
    with socket.create_connection((url.hostname, url.port), 60) as connection:
        head = f"POST /v1/files HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\nContent-Length: {length}\r\n"
        connection.sendall(f"{head}Content-Type: {FORM['Content-Type']}\r\n\r\n".encode() + FILE_PART)
        yield connection


def test_an_upload_goes_to_disk_as_it_arrives_and_is_deleted_if_its_client_goes(rig, key):
    before = on_disk(rig)
    with begun(rig, key, 10**7) as connection:
        connection.sendall(bytes(2 * 10**6))
        wait_for(lambda: any(path.stat().st_size > 10**6 for path in on_disk(rig) - before))
    wait_for(lambda: on_disk(rig) == before)


def test_an_upload_that_declares_too_much_is_refused_before_it_is_sent(rig, key):
    with begun(rig, key, 10**9) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (FILE_PART + b"text" + PURPOSE_PART, "cut short"),
        (FILE_PART + b"text\r\n--X--", "purpose: it must be one of"),
        (FILE_PART + PURPOSE_PART + b"--X--", "is empty"),
        (PURPOSE_PART[2:] + b"--X--", "no field named `file`"),
        (FILE_PART + b"one\r\n" + FILE_PART + b"two" + PURPOSE_PART + b"--X--", "twice"),
        (FILE_PART.replace(b"a.txt", b"\xff") + b"text" + PURPOSE_PART + b"--X--", "UTF-8"),
        (FILE_PART + b"text" + PURPOSE_PART + bytes(10**5), "Besides its file"),
        (b"--X\r\nno header here\r\n", "not valid multipart"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_form_is_refused_with_the_cause(rig, web, key, body, words):
    before, headers = on_disk(rig), FORM | {"Authorization": f"Bearer {key}"}
    response = web.post(f"{rig.members['a'].url}/v1/files", content=body, headers=headers)
    assert (response.status_code, on_disk(rig)) == (400, before)
    assert words in response.json()["error"]["message"]


def test_a_revoked_keys_files_are_deleted(rig, client, key):
    before = on_disk(rig)
    upload(client())
    rig.revoked.add(key)
    wait_for(lambda: on_disk(rig) == before)


def test_a_file_is_gone_once_it_has_expired(rig, client, monkeypatch):
    before = on_disk(rig)
    made = upload(client(), expires_after={"anchor": "created_at", "seconds": 3600})
    assert (made.expires_at, list(client().files.list())) == (made.created_at + 3600, [made])
    monkeypatch.setattr(shelf, "time", SimpleNamespace(time=lambda: time.time() + 3601))
    assert not list(client().files.list())
    with refused(404, "file_not_found"):
        client().files.content(made.id)
    wait_for(lambda: on_disk(rig) == before)


def test_a_restart_sweeps_what_was_half_written_and_a_purge_all_but_a_strangers_file(tmp_path, caplog):
    folder = StateFolder(tmp_path).uploads
    folder.mkdir()
    kept = {"holiday.data", f"{'1' * 28}.data", f"{'1' * 28}.json"}
    for name in (*kept, f"{'2' * 28}.data"):
        (folder / name).write_text('{"version": 2}')
    Shelf(folder)
    assert {path.name for path in folder.iterdir()} == kept
    assert "from a later Baton" in caplog.text
    purge(tmp_path)
    assert [path.name for path in folder.iterdir()] == ["holiday.data"]
