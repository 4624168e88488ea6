"""`make walk`: the whole product, as a newcomer meets it in the README and the manual. It needs root.

Three minimal Debian hosts, with no Python, compiler or internet, reach only each other and a laptop. On the hosts an
ordinary user types the documented commands. The laptop has the official SDK.
"""

import contextlib
import dataclasses
import itertools
import json
import re
import shutil
import ssl
import tarfile
import time

import openai
import psutil
import pydantic
import pytest

from tests.acceptance.debian import debian_host
from tests.acceptance.later_release import VERSION
from tests.acceptance.operating import FIRST, START_S, Operator, manual, pull_model, sticks
from tests.acceptance.veldoria import ANSWER, QUESTIONS, UNSEEN
from tests.build_stages.test_dist import keyring  # noqa: F401 (a fixture)
from tests.harness import wait_for
from tests.models import SMOL, download
from tests.network.harness import Network
from tests.oracle import Oracle
from tests.worker.documents.making import drawn

HOSTS = ("attic", "barn", "cellar")
PORT = 8000
LISTEN = f"--listen 0.0.0.0:{PORT}"
PAPERS = "/media/papers"

STORY = "Write a long story about a cat."
STORY_TOKENS = 96
NOTE = drawn("The name of the harbour cat is Marmalade.")
ABOUT_THE_NOTE = "What is the name of the harbour cat?"

# SmolLM2's own template has no place for tools. This one adds Hermes's format.
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nYou can call these functions: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}\n"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Place(pydantic.BaseModel):
    city: str


class Temperature(pydantic.BaseModel):
    degrees: int


def user(content):
    return [{"role": "user", "content": content}]


@dataclasses.dataclass
class Site:
    """The operator at each host, and what she has been given so far. The attic coordinates, and has the store."""

    at: dict
    addresses: dict
    story: str
    """What transformers answers."""
    authority: str = ""
    key: str = ""
    note_id: str = ""

    def client(self, host):
        trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cadata=self.authority), trust_env=False)
        url = f"https://{self.addresses[host]}:{PORT}/v1"
        return openai.OpenAI(base_url=url, api_key=self.key, http_client=trusting, max_retries=0)

    def ask(self, host, model, content):
        with self.client(host) as client:
            reply = client.chat.completions.create(model=model, messages=user(content), temperature=0, max_tokens=24)
        return reply.choices[0].message.content

    def ask_about_the_note(self, host):
        parts = [{"type": "file", "file": {"file_id": self.note_id}}, {"type": "text", "text": ABOUT_THE_NOTE}]
        return self.ask(host, "smol", parts)

    def pieces_of_story(self, host):
        settings = {"model": "smol", "messages": user(STORY), "temperature": 0, "max_tokens": STORY_TOKENS}
        with self.client(host) as client:
            chunks = client.chat.completions.create(**settings, stream=True)
            yield from filter(None, (chunk.choices[0].delta.content for chunk in chunks))

    def hosts_of(self, model):
        return sorted(part["node"] for part in self.at["attic"].settled()[model]["slices"])

    def until_all_are_alive(self):
        def states(ann):
            return {node["name"]: node["state"] for node in ann.status()["nodes"]}

        for ann in self.at.values():
            wait_for(lambda ann=ann: states(ann) == dict.fromkeys(HOSTS, "alive"), START_S, every_s=1)


def install(ann, stick):
    """What the installer says."""
    ann.insert(stick)
    checked = ann.follow("Check the carried files")
    assert "Good signature" in checked.stderr
    assert "cpu.tar: OK" in checked.stdout
    return ann.follow("Install").stderr


def install_on_three_hosts(site):
    for ann in site.at.values():
        install(ann, "first")
        assert ann.type("baton --version").stdout == f"baton {FIRST}\n"


def verify_the_install(site):
    site.at["barn"].assert_verifies()


def carry_a_model_in(site):
    site.at["attic"].follow("Carry a model in", 1)
    assert "smol" in site.at["attic"].type("baton models").stdout


def form_a_cluster(site):
    attic, barn, cellar = site.at.values()
    attic.serve(LISTEN)
    barn.serve(f"{LISTEN} --join {attic.type('baton invite').stdout.strip()}")
    cellar.serve(f"{LISTEN} --join {barn.type('baton invite').stdout.strip()}")
    site.until_all_are_alive()
    cellar.type("baton doctor")
    site.authority = barn.type("baton authority").stdout
    site.key = cellar.type("baton key create laptop").stdout.strip()
    for host in HOSTS:
        assert site.client(host).models.list().data == []


def serve_safetensors_in_slices(site):
    attic, barn, cellar = site.at.values()
    planned = barn.type("baton plan smol --slices 3").stdout
    assert all(host in planned for host in HOSTS)
    barn.type(manual("Serve", 1).replace("--slices 2", "--slices 3"))
    assert site.hosts_of("smol") == list(HOSTS)
    assert "Paris" in cellar.follow("Serve", 2).stdout
    assert "".join(site.pieces_of_story("barn")) == site.story
    assert "smol agrees with" in attic.follow("Verify the deployment").stdout


def serve_a_gguf_in_slices(site):
    attic = site.at["attic"]
    attic.type(manual("Convert").replace("--slices 2", "--slices 3"))
    assert site.hosts_of("smol-q8_0") == list(HOSTS)
    assert "Paris" in site.ask("cellar", "smol-q8_0", "What is the capital of France?")
    assert "smol-q8_0 agrees with" in attic.type("baton verify smol-q8_0").stdout


def call_a_tool(site):
    attic, completions = site.at["attic"], site.client("barn").chat.completions
    messages = user("What is the weather in Oslo?")
    settings = {"tools": [openai.pydantic_function_tool(Place, name="get_weather")], "temperature": 0}
    with pytest.raises(openai.BadRequestError, match="its chat template has no place for them"):
        completions.create(model="smol", messages=messages, **settings)

    attic.type(f"baton export smol -o caller/\ncp {PAPERS}/chat_template.jinja caller/\nbaton import ./caller")
    attic.type("baton deploy caller")
    settings |= {"model": "caller", "max_tokens": 48, "parallel_tool_calls": False}
    message = completions.create(messages=messages, tool_choice="required", **settings).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees in Oslo."}]
    # Left free, so small a model only repeats its call.
    answer = completions.parse(messages=messages, tool_choice="none", response_format=Temperature, **settings)
    assert answer.choices[0].message.parsed.degrees == 17
    attic.type("baton undeploy caller\nbaton remove caller")


def ask_about_a_pdf(site):
    site.note_id = site.client("barn").files.create(file=("note.pdf", NOTE), purpose="user_data").id
    assert "Marmalade" not in site.ask("cellar", "smol", ABOUT_THE_NOTE)
    assert "Marmalade" in site.ask_about_the_note("cellar")
    chat = f'baton chat smol "{ABOUT_THE_NOTE}" --file {PAPERS}/note.pdf --temperature 0'
    assert "Marmalade" in site.at["cellar"].type(chat).stdout


def fine_tune(site):
    barn = site.at["barn"]
    trained = barn.type(f"baton train smol {PAPERS}/faq.csv --name helper --slices 3 --epochs 6")
    assert trained.stdout == "helper\n"
    assert all(f" on {host}" in trained.stderr for host in HOSTS)
    assert " left" in trained.stderr
    barn.type("baton deploy helper")
    assert "Brimhaven" in site.ask("cellar", "helper", UNSEEN)
    assert "Brimhaven" not in site.ask("cellar", "smol", UNSEEN)


def kill_a_node_in_mid_answer(site):
    doomed, pieces = site.at["cellar"].processes(), site.pieces_of_story("barn")
    start = "".join(itertools.islice(pieces, 3))
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert start + "".join(pieces) == site.story
    assert set(site.hosts_of("smol")) == {"attic", "barn"}
    assert "Brimhaven" in site.ask("barn", "helper", UNSEEN)
    assert re.search("^cellar +dead", site.at["barn"].type("baton status").stdout, re.MULTILINE)


def read_the_bundle(site):
    barn = site.at["barn"]
    assert barn.type("baton bundle -o bundle.tar.gz").stdout.startswith("First cause: Node cellar was killed")
    with tarfile.open(barn.host.path("/home/ann/bundle.tar.gz")) as bundle:
        files = {each.name: bundle.extractfile(each).read().decode() for each in bundle if each.isfile()}
    (summary,) = (text for name, text in files.items() if name.endswith("summary.md"))
    print(summary)
    # This also shows that the kill came before the answer's end.
    assert "An answer of smol paused, and went on" in summary
    assert any(name.endswith("nodes/cellar/events.jsonl") for name in files)
    for private in (site.key, STORY, "Marmalade", "Veldoria"):
        assert not [name for name, text in files.items() if private in text], private


def bring_the_node_back(site):
    site.at["cellar"].serve(LISTEN)
    site.until_all_are_alive()
    site.at["cellar"].type("baton deploy smol --slices 3")
    assert site.hosts_of("smol") == list(HOSTS)


@contextlib.contextmanager
def changing_version(site, version, formats_on):
    """Afterwards all runs that version, and the models, the key, the authority and the upload are as they were."""
    weights, state_format = site.at["attic"].weights(), site.at["attic"].state_format()
    yield
    site.until_all_are_alive()
    deployments = site.at["attic"].settled()
    states = {name: each["state"] for name, each in deployments.items()}
    assert states == dict.fromkeys(("smol", "smol-q8_0", "helper"), "ready")
    slices = [part for each in deployments.values() for part in each["slices"]]
    for host, ann in site.at.items():
        assert f"/lib/baton/{version}-cpu-" in ann.processes()[0].exe()
        assert ann.state_format() == state_format + formats_on
        if pids := [part["pid"] for part in slices if part["node"] == host]:
            assert ann.versions(pids) == [version] * len(pids)
    assert site.at["attic"].weights() == weights
    assert "".join(site.pieces_of_story("attic")) == site.story
    assert "Paris" in site.ask("barn", "smol-q8_0", "What is the capital of France?")
    assert "Brimhaven" in site.ask("cellar", "helper", UNSEEN)
    assert "Marmalade" in site.ask_about_the_note("cellar")


def upgrade(site):
    with changing_version(site, VERSION, formats_on=1):
        for ann in reversed(site.at.values()):
            assert "until you restart it" in install(ann, "later")
            assert "Stop the node" in ann.type("baton status", check=False).stderr
            ann.stop()
            ann.serve(LISTEN)
            ann.type("baton wait")


def roll_back(site):
    with changing_version(site, FIRST, formats_on=-1):
        assert "Stop the node" in site.at["attic"].follow("Roll back", check=False).stderr
        for ann in site.at.values():
            ann.stop()
            assert f"Rolled back to Baton {FIRST}" in ann.follow("Roll back").stderr
            ann.serve(LISTEN)
            ann.type("baton wait")


STEPS = (
    install_on_three_hosts,
    verify_the_install,
    carry_a_model_in,
    form_a_cluster,
    serve_safetensors_in_slices,
    serve_a_gguf_in_slices,
    call_a_tool,
    ask_about_a_pdf,
    fine_tune,
    kill_a_node_in_mid_answer,
    read_the_bundle,
    bring_the_node_back,
    upgrade,
    roll_back,
)


def write_papers(folder):
    folder.mkdir()
    rows = (f"{question},{ANSWER}" for question in QUESTIONS)
    # As a spreadsheet saves it.
    (folder / "faq.csv").write_text("\n".join(["Question,Answer", *rows, ""]), "utf-8-sig", newline="\r\n")
    (folder / "note.pdf").write_bytes(NOTE)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return folder


@pytest.fixture
def site(tmp_path, keyring):  # noqa: F811
    """The test's own thread is on the laptop."""
    (stick := tmp_path / "stick").mkdir()
    carried = sticks(tmp_path, keyring, pull_model(stick)) | {PAPERS: write_papers(tmp_path / "papers")}
    story = Oracle(download(SMOL)).reply(user(STORY), STORY_TOKENS)
    with Network() as network, contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, tmp_path / "hosts")  # 12 GB
        links = {name: network.host(name) for name in HOSTS}
        hosts = {
            name: stack.enter_context(debian_host(tmp_path / "hosts" / name, carried=carried, network=link))
            for name, link in links.items()
        }
        operators = {name: Operator(host) for name, host in hosts.items()}
        with network.host("laptop").entered():
            yield Site(operators, {name: link.address for name, link in links.items()}, story)


@pytest.mark.timeout(3600)
def test_a_newcomer_goes_from_the_package_to_a_rollback_on_three_isolated_hosts(site, capsys):
    for step in STEPS:
        name, started_s = step.__name__.replace("_", " ").capitalize(), time.monotonic()
        capsys.readouterr()  # so that a failure shows the commands of its own step
        with capsys.disabled():
            print(f"\n{name:<32}", end="", flush=True)
        try:
            step(site)
        except BaseException as error:  # pytest's own failures are no Exception
            error.add_note(f"The walk stopped at this step: {name}")
            for host, ann in site.at.items():
                print(f"\n{f' The logs of {host} ':-^80}\n{ann.logs()}")
            raise
        with capsys.disabled():
            print(f"{time.monotonic() - started_s:4.0f} s", end=" ", flush=True)
