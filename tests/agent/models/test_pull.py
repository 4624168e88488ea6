import json

import pytest
from huggingface_hub import constants

from baton_agent.errors import BatonError
from baton_agent.models.files import quietly
from baton_agent.models.hub import fetch_config, want
from baton_agent.models.importing import import_model
from baton_agent.models.pull import pull_model
from baton_agent.models.selection import select
from tests.agent.models.conftest import MB, bytes_held, contents
from tests.agent.models.mock_hub import FIRST, GGUFS, INDEX, MODEL, REPOSITORY, SECOND, WANTED

pytestmark = pytest.mark.usefixtures("inspected")


def interrupted_pull(store):
    """Stops within the second shard, as Ctrl-C would."""

    def progress(label, done, total):
        if label.startswith("Downloading") and done > 1.5 * MB:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pull_model(store, WANTED, progress=progress)
    assert store.names() == []


def fill_cache(tmp_path, hub, files):
    repository = tmp_path / "cache/models--org--Tiny"
    for path, data in [("refs/main", hub.commit.encode()), *((f"snapshots/{hub.commit}/{f}", MODEL[f]) for f in files)]:
        (repository / path).parent.mkdir(parents=True, exist_ok=True)
        (repository / path).write_bytes(data)


def test_only_what_is_needed_is_fetched_and_it_is_kept_once(hub, store, tmp_path):
    model = pull_model(store, WANTED)
    assert (model.name, contents(model.path)) == ("Tiny", MODEL)
    assert sorted(file for file, _ in hub.sent) == sorted(file for file in MODEL if MODEL[file])
    assert sum(map(len, contents(tmp_path).values())) < 2.1 * MB


def test_a_plan_fetches_only_the_config(hub, tmp_path):
    assert fetch_config(WANTED, tmp_path, quietly).read_bytes() == MODEL["config.json"]
    assert hub.sent == [("config.json", 0)]
    hub.files = dict.fromkeys(["config.json", *GGUFS], b"{}")
    with pytest.raises(BatonError, match="name the repository that it was made from"):
        fetch_config(WANTED, tmp_path, quietly)


def test_a_pull_needs_room_for_one_copy_only(hub, small_store):
    hub.files[FIRST] = bytes(5 * MB)
    assert pull_model(small_store, WANTED).size_bytes > 6 * MB
    with pytest.raises(BatonError, match="Not enough disk space"):
        pull_model(small_store, WANTED, "second")
    assert hub.sent.count((FIRST, 0)) == 1


def test_pulling_again_asks_the_hub_nothing(hub, store):
    first, requests = pull_model(store, WANTED), hub.requests
    assert (pull_model(store, WANTED), hub.requests) == (first, requests)


def test_a_repair_fetches_only_the_damaged_shard(hub, store):
    (pull_model(store, WANTED).path / SECOND).write_bytes(b"cut")
    assert contents(pull_model(store, WANTED).path) == MODEL
    assert (hub.sent.count((FIRST, 0)), hub.sent.count((SECOND, 0))) == (1, 2)


def test_an_interrupted_pull_resumes_inside_a_file(hub, store):
    interrupted_pull(store)
    hub.sent.clear()
    assert contents(pull_model(store, WANTED).path) == MODEL
    index, (file, start) = hub.sent
    assert index == (INDEX, 0) and file == SECOND and start > 0.4 * MB


def test_a_server_that_ignores_ranges_still_gives_the_right_bytes(hub, store):
    hub.honours_ranges = False
    interrupted_pull(store)
    assert contents(pull_model(store, WANTED).path) == MODEL


def test_parts_of_two_revisions_are_never_joined(hub, store):
    interrupted_pull(store)
    hub.commit, hub.files["config.json"] = "d" * 40, b"[]"
    assert contents(pull_model(store, WANTED).path) == MODEL | {"config.json": b"[]"}


def test_an_abandoned_pull_can_be_removed(hub, store):
    interrupted_pull(store)
    store.remove("Tiny")
    assert bytes_held(store) == 0


def test_a_large_file_comes_in_ranges_over_connections_that_keep_dropping(hub, store, monkeypatch):
    monkeypatch.setattr("baton_agent.models.hub.RANGE_BYTES", 300_000)
    hub.alter = lambda body: body[:200_000]
    assert contents(pull_model(store, WANTED).path) == MODEL


def test_a_transfer_that_gains_nothing_gives_up(hub, store):
    hub.alter = lambda body: b"" if len(body) == MB else body
    with pytest.raises(BatonError, match=r"Cannot reach .* pull again, which resumes"):
        pull_model(store, WANTED)


def test_a_damaged_download_is_not_stored(hub, store):
    hub.alter = lambda body: body[::-1] if body == MODEL[SECOND] else body
    with pytest.raises(BatonError, match=f"{SECOND} arrived damaged"):
        pull_model(store, WANTED)
    hub.alter = lambda body: body
    assert contents(pull_model(store, WANTED).path) == MODEL


def test_cached_files_are_not_fetched_and_stay_in_the_cache(hub, store, tmp_path):
    fill_cache(tmp_path, hub, [FIRST])
    before = contents(tmp_path / "cache")
    model = pull_model(store, WANTED)
    assert contents(model.path) == MODEL and (FIRST, 0) not in hub.sent
    (model.path / FIRST).write_bytes(b"The stored file is a copy of its own.")
    assert contents(tmp_path / "cache") == before


def test_offline_a_pull_uses_the_cache_or_says_what_to_do(hub, store, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for cached in ([], ["config.json"]):
        fill_cache(tmp_path, hub, cached)
        with pytest.raises(BatonError, match=r"HF_HUB_OFFLINE is set.*baton import"):
            pull_model(store, WANTED)
    fill_cache(tmp_path, hub, MODEL)
    assert (contents(pull_model(store, WANTED).path), hub.requests) == (MODEL, 0)


def test_a_hub_that_does_not_answer_is_named(hub, store):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(BatonError, match=rf"Cannot reach {hub.url}: .*refused.*baton import"):
        pull_model(store, WANTED)


def test_a_revision_is_pinned_to_its_commit_and_the_size_comes_before_the_weights(hub, store):
    hub.revisions["refs/pr/1"], said = hub.commit, []
    with pytest.raises(BatonError, match="has no revision 'v2'"):
        pull_model(store, want(REPOSITORY, "v2"))
    pull_model(store, want(REPOSITORY, "refs/pr/1"), announce=lambda text: said.append((text, list(hub.sent))))
    assert said == [(f"org/Tiny at {hub.commit}: safetensors, 2 MB in 6 files.", [(INDEX, 0)])]


def test_a_given_token_is_used_and_is_in_no_file_and_no_message(hub, store, tmp_path):
    hub.token = "hf_secret"
    pull_model(store, want(REPOSITORY, token="hf_secret\r\n"))
    assert not any(b"hf_secret" in content for content in contents(tmp_path).values())
    hub.echoes_token = True
    for token, words in (("hf_secret", r"Bearer \[token\] is bad"), ("hf_secret é", "Copy it again")):
        with pytest.raises(BatonError, match=words) as refusal:
            pull_model(store, want(REPOSITORY, token=token), "other")
        assert "hf_secret" not in str(refusal.value)


def test_a_gated_repository_needs_the_right_token(hub, store, monkeypatch):
    hub.token = "member"
    with pytest.raises(BatonError, match=r"is gated.*HF_TOKEN"):
        pull_model(store, WANTED)
    monkeypatch.setenv("HF_TOKEN", "member")
    assert contents(pull_model(store, WANTED).path) == MODEL


@pytest.mark.parametrize(
    ("repository", "words"),
    [("org/Absent", "has no model org/Absent.*spelling"), ("./a/b", "not a repository"), ("a/b..c", "not a repo")],
)
def test_a_wrong_repository_is_refused(hub, store, repository, words):
    with pytest.raises(BatonError, match=words):
        pull_model(store, want(repository))


def test_a_taken_name_is_refused_before_the_weights_are_fetched(hub, store, source):
    import_model(store, source)
    with pytest.raises(BatonError, match="different model named Tiny"):
        pull_model(store, WANTED)
    assert hub.sent == [(INDEX, 0)]


def test_a_model_that_cannot_be_served_leaves_no_download(hub, store):
    hub.files["config.json"] = b'{"model_type": "unheard-of"}'
    with pytest.raises(BatonError, match="org/Tiny has an unknown architecture"):
        pull_model(store, WANTED)
    assert bytes_held(store) == 0


@pytest.mark.parametrize("shard", ["absent.safetensors", "pytorch_model.bin", "../x.safetensors"])
def test_an_index_may_name_only_the_repositorys_safetensors(hub, store, shard):
    hub.files[INDEX] = json.dumps({"weight_map": {"a": shard}}).encode()
    with pytest.raises(BatonError, match=f"names {shard}"):
        pull_model(store, WANTED)


def test_one_quantisation_is_fetched_with_all_its_parts(hub, store):
    hub.files = dict.fromkeys(GGUFS, b"GGUF")
    with pytest.raises(
        BatonError, match=r"several GGUF models. Choose one with --file:\n  Q8/.*\n  m-Q4_K_M.*\n  .*S.gguf$"
    ):
        pull_model(store, WANTED)
    model = pull_model(store, want(REPOSITORY, gguf="m-Q8_0-00002-of-00002.gguf"))
    assert [file for file, _ in hub.sent] == [f"Q8/{file}" for file in model.manifest.files] == GGUFS[3:]


def test_a_gguf_may_be_chosen_by_the_end_of_its_name():
    assert select("r", GGUFS, "q4_k_m") == select("r", GGUFS[:1], None) == ["m-Q4_K_M.gguf"]
    with pytest.raises(BatonError, match="no GGUF file named 'Q5'"):
        select("r", GGUFS, "Q5")


def test_a_repository_of_pickles_is_refused():
    with pytest.raises(BatonError, match="Pickle weights"):
        select("r", ["config.json", "pytorch_model.bin"], None)
