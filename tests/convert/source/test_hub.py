"""hf: sources, from a loopback server that misbehaves, and from the real hub."""

import itertools
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time

import pytest
from support.checkpoints import random_moe, read_tensors, write_checkpoint
from support.hub import MODEL, Hub

SIZES = {"hidden": 256, "width": 192, "experts": 24}  # matrices too long for the cache of short reads


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("published"), *random_moe(**SIZES), shards=2)


@pytest.fixture
def hub(folder):
    with Hub() as server:
        server.publish(folder)
        yield server


@pytest.fixture(scope="module")
def expected(sluice, folder, tmp_path_factory):
    """The container from a hub that behaves."""
    with Hub() as server:
        server.publish(folder)
        return Conversion(sluice, server, tmp_path_factory.mktemp("expected")).finish()


class Conversion:
    def __init__(self, sluice, hub, folder):
        self.sluice, self.hub, self.path, self.notes = sluice, hub, folder / "m.slab", ""

    def finish(self, *flags, source=MODEL, env=None, **options):
        env = self.hub.env | (env or {})
        self.notes = self.sluice("convert", source, "-o", self.path, *flags, env=env, **options).stderr
        assert [path.name for path in self.path.parent.glob("m.slab*")] == ["m.slab"]
        return self.path.read_bytes()

    def error(self, source=MODEL, env=None, **options):
        message = self.sluice.error("convert", source, "-o", self.path, env=self.hub.env | (env or {}), **options)
        assert not self.path.exists()
        return message

    def stop(self, how, ready):
        """Starts, and sends a signal once `ready()`."""
        command = [self.sluice.program, "convert", MODEL, "-o", self.path, "--threads", "2"]
        env = self.sluice.env | self.hub.env
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, encoding="utf-8") as process:
            deadline = time.monotonic() + 60
            while not ready() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            process.send_signal(how)
            self.notes = process.communicate(timeout=60)[1]
        self.hub.interfere = lambda request: False
        assert process.returncode != 0 and not self.path.exists()

    def interrupt_halfway(self):
        """Ctrl-C while the server has gone silent."""
        weights, silent = itertools.count(), threading.Event()

        def fall_silent(request):
            if is_weights(request) and next(weights) >= 40:
                silent.set()
                return self.hub.closing.wait()

        self.hub.interfere = fall_silent
        self.stop(signal.SIGINT, silent.is_set)


@pytest.fixture
def conversion(sluice, hub, tmp_path):
    return Conversion(sluice, hub, tmp_path)


def is_weights(request):
    return request.server == "cdn" and request.first > 0


def weight_bytes(hub):
    return sum(request.last + 1 - request.first for request in hub.requests if is_weights(request))


def test_same_weights_as_from_the_folder(sluice, folder, expected, tmp_path):
    (tmp_path / "hub.slab").write_bytes(expected)
    sluice("convert", folder, "-o", tmp_path / "folder.slab")
    for name in "hub", "folder":
        sluice("export", tmp_path / f"{name}.slab", "-o", tmp_path / name)
    assert read_tensors(tmp_path / "hub") == read_tensors(tmp_path / "folder") != {}


def test_one_commit_is_pinned_while_the_branch_moves(conversion, hub, expected, tmp_path):
    pinned = hub.branches["main"]
    later = hub.publish(write_checkpoint(tmp_path / "later", *random_moe(seed=1, **SIZES), shards=2), "next")
    hub.interfere = lambda request: len(hub.requests) > 1 and hub.branches.update(main=later)
    assert conversion.finish() == expected
    assert {request.revision for request in hub.requests[1:]} == {pinned}
    assert f"{MODEL}@{pinned}" in conversion.notes


def test_revision(conversion, hub, expected):
    hub.branches = {"refs/pr/7": hub.branches["main"]}
    assert "no such revision" in conversion.error()
    assert conversion.finish(source=MODEL + "@refs/pr/7") == expected


def test_the_token_goes_to_the_hub_alone(conversion, hub):
    conversion.finish(env={"HF_TOKEN": " hf_mock\r\n"})
    assert {(request.server, request.authorization) for request in hub.requests} == {
        ("hub", "Bearer hf_mock"),
        ("cdn", None),
    }
    assert "hf_mock" not in conversion.notes


@pytest.mark.parametrize(
    ("env", "sent"),
    [
        ({}, "Bearer hf_stored"),
        ({"HF_TOKEN": "hf_mock"}, "Bearer hf_mock"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
    ],
)
def test_the_token_of_hf_auth_login(conversion, hub, tmp_path, env, sent):
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "huggingface" / "token").write_text("hf_stored\n")
    conversion.finish(env=env | {"XDG_CACHE_HOME": str(tmp_path)})
    assert {(request.server, request.authorization) for request in hub.requests} == {("hub", sent), ("cdn", None)}


def test_reads_overlap_and_bypass_the_hub(conversion, hub):
    several, arrivals = threading.Barrier(4), itertools.count()
    hub.interfere = lambda request: is_weights(request) and next(arrivals) < 4 and several.wait(30) is None
    conversion.finish()
    assert not several.broken
    assert len(hub.resolves("-of-")) == 2


def expire_addresses(hub):
    hub.skipped += hub.lifetime


def test_an_address_is_not_tied_to_one_range(conversion, hub):
    conversion.finish()
    assert all(request.status == 206 for request in hub.requests if request.server == "cdn")
    assert len(hub.resolves("-of-")) == 2


def test_an_expiry_costs_one_resolve_for_all_threads(conversion, hub, expected):
    """Eight reads meet the expiry together, and the hub is slow to answer."""
    together, arrivals = threading.Barrier(8, lambda: expire_addresses(hub)), itertools.count()

    def expire(request):
        if is_weights(request) and next(arrivals) in range(20, 28):
            together.wait(30)
        elif request.server == "hub" and hub.skipped:
            time.sleep(0.05)

    hub.interfere = expire
    assert conversion.finish() == expected
    assert sum(request.status == 403 for request in hub.requests) >= 8
    assert 2 < len(hub.resolves("-of-")) <= 4
    assert "trying again" not in conversion.notes


def test_passing_trouble_at_the_cdn_costs_no_resolve(conversion, hub, expected):
    troubled = set()

    def fail_once(request):
        place = request.name, request.first
        if is_weights(request) and place not in troubled and len(troubled) < 10:
            troubled.add(place)
            return request.answer(503)

    hub.interfere = fail_once
    assert conversion.finish() == expected
    assert len(hub.resolves("-of-")) == 2


@pytest.mark.slow
def test_an_address_that_stays_down_is_replaced(conversion, hub, expected):
    down = []

    def fail_for_good(request):
        if request.server == "cdn" and not down:
            down.append(request.path)
        return request.path in down and request.answer(503)

    hub.interfere = fail_for_good
    assert conversion.finish() == expected


@pytest.mark.slow
def test_a_spent_quota_is_waited_out(conversion, hub, expected):
    def spend(request):
        if len(hub.requests) == 1:
            hub.window_end, hub.used = hub.now() + 2, hub.quota

    hub.interfere = spend
    assert conversion.finish() == expected
    assert sum(request.status == 429 for request in hub.requests) == 1


def test_a_quota_with_requests_left_is_not_waited_for(conversion, hub, expected):
    """The 429 is then for another limit."""
    headers = {"RateLimit": '"resolvers";r=2900;t=300', "Retry-After": 0}
    hub.interfere = lambda request: len(hub.requests) == 1 and request.answer(429, headers=headers)
    assert conversion.finish(timeout=20) == expected


def test_a_spent_allowance_is_not_retried(conversion, hub):
    hub.allowance_spent = True
    assert "download allowance" in conversion.error(timeout=20)
    assert len(hub.requests) == 1


@pytest.mark.parametrize("server", ["without HEAD", "without a CDN", "without the hub's headers"])
def test_plainer_servers(conversion, hub, expected, server):
    commit = hub.branches["main"]

    def serve(request):
        if server == "without HEAD":
            return request.method == "HEAD" and request.answer(501)
        if request.server != "hub" or "-of-" not in request.name:
            return False
        if server == "without a CDN":
            return hub.send_file(request, commit, {}, None)
        return request.answer(302, headers={"Location": hub.sign(request, commit)})

    hub.interfere = serve
    assert conversion.finish() == expected


def test_a_mirror_that_redirects_to_the_hub(conversion, hub, expected):
    assert conversion.finish(env={"HF_ENDPOINT": hub.mirror.url, "HF_TOKEN": "hf_mock"}, timeout=20) == expected
    assert f"{MODEL}@{hub.branches['main']}" in conversion.notes and "trying again" not in conversion.notes
    assert len(hub.resolves("-of-")) == 2
    assert {(request.server, request.authorization) for request in hub.requests} == {
        ("mirror", "Bearer hf_mock"),
        ("hub", None),
        ("cdn", None),
    }


def test_refusals_behind_a_mirror_are_explained(conversion, hub):
    env = {"HF_ENDPOINT": hub.mirror.url, "HF_TOKEN": "hf_mock"}
    assert "no such revision" in conversion.error(MODEL + "@nowhere", env, timeout=20)
    hub.gated = True
    message = conversion.error(env=env, timeout=20)
    assert "gated" in message and f"HF_ENDPOINT set to {hub.hub.url}" in message


@pytest.mark.parametrize("target", ["hub", "cdn"])
def test_a_plain_404_after_a_redirect_is_final(conversion, hub, expected, target):
    """Some mirrors send every request on to their storage, without knowing which files it has."""
    commit = hub.branches["main"]

    def serve(request):
        if request.name in hub.commits[commit]:
            return False
        if request.server == "mirror":
            return target == "cdn" and request.answer(302, headers={"Location": hub.sign(request, commit)})
        return request.answer(404)

    hub.interfere = serve
    assert conversion.finish(env={"HF_ENDPOINT": hub.mirror.url}, timeout=20) == expected
    absent = [request.name for request in hub.requests if request.status == 404]
    assert len(absent) == len(set(absent)) > 0


def test_a_404_from_the_cdn_does_not_hide_a_file_that_the_hub_has(conversion, hub, expected):
    arrivals = itertools.count()
    hub.interfere = lambda request: request.server == "cdn" and next(arrivals) == 0 and request.answer(404)
    assert conversion.finish() == expected


@pytest.fixture
def login(hub, tmp_path):
    """The file in which `hf auth login` keeps the token."""
    path = tmp_path / "token"
    path.write_text("hf_old\n")
    hub.env["HF_TOKEN_PATH"] = str(path)
    return path


@pytest.mark.parametrize("env", [{}, {"HF_TOKEN": "hf_old"}])
def test_a_public_model_needs_no_valid_token(conversion, hub, expected, login, env):
    hub.expired_tokens.add("hf_old")
    assert conversion.finish(env=env) == expected
    assert [request.authorization for request in hub.requests if request.authorization] == ["Bearer hf_old"]
    assert conversion.notes.count("carrying on without it") == 1 and "hf_old" not in conversion.notes


def test_a_gated_model_names_the_expired_token(conversion, hub, login):
    hub.gated, hub.expired_tokens = True, {"hf_old"}
    message = conversion.error()
    assert "gated" in message and f"renew the token in {login}" in message and "carrying on" not in message
    assert len(hub.requests) == 2


@pytest.mark.parametrize("gated", [False, True])
def test_a_token_that_expires_on_the_way(conversion, hub, expected, login, gated):
    """For the gated model, the hub's own tools have stored a new one by then."""

    def expire():
        if gated:
            login.write_text("hf_new\n")
        hub.expired_tokens.add("hf_old")
        expire_addresses(hub)

    hub.gated, arrivals = gated, itertools.count()
    hub.interfere = lambda request: is_weights(request) and next(arrivals) == 20 and expire()
    assert conversion.finish() == expected
    assert hub.resolves()[-1].authorization == ("Bearer hf_new" if gated else None)


def test_dry_run_fetches_only_headers(sluice, hub, expected):
    assert sluice.json("convert", MODEL, "--dry-run", env=hub.env)["output_bytes"] == len(expected)
    assert weight_bytes(hub) == 0


FAULTS = {
    "dropped halfway": lambda hub, request: hub.serve_normally(request, cut=100),
    "dropped at once": lambda hub, request: setattr(request.handler, "close_connection", True) is None,
    "overloaded": lambda hub, request: request.answer(503, b"<html>later</html>"),
    "rate limited": lambda hub, request: request.answer(429, headers={"Retry-After": 0}),
    "expired link": lambda hub, request: request.server == "cdn" and request.answer(403, b"expired"),
    "short range": lambda hub, request: (
        request.method == "GET" and setattr(request, "last", (request.first + request.last) // 2)
    ),
    "range ignored": lambda hub, request: (
        request.server == "cdn" and request.answer(200, hub.commits[request.revision][request.name][0])
    ),
    "relative redirect": lambda hub, request: request.answer(307, headers={"Location": request.handler.path}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_change_nothing(conversion, hub, expected, fault):
    arrivals = itertools.count()
    hub.interfere = lambda request: next(arrivals) % 11 == 1 and FAULTS[fault](hub, request)
    assert conversion.finish() == expected


@pytest.mark.slow
def test_a_stalled_transfer_is_made_again(conversion, hub, expected):
    arrivals = itertools.count()

    def stall(request):
        if is_weights(request) and next(arrivals) == 30:
            hub.serve_normally(request, cut=0)
            return hub.closing.wait()

    hub.interfere = stall
    assert conversion.finish() == expected
    assert "stalled" in conversion.notes


@pytest.mark.parametrize(
    ("status", "headers", "token", "reason"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "", "gated; accept its terms on its page at the hub, and set HF_TOKEN"),
        (403, {"X-Error-Code": "GatedRepo"}, "hf_mock", "check that HF_TOKEN is valid"),
        (401, {}, "", "no such model, or it is private"),
        (404, {}, "", "no such model"),
        (302, {"Location": "/org/model/resolve/main/config.json"}, "", "more than 10 times"),
        (302, {"Location": "ftp://127.0.0.1:1/config.json"}, "", "not https"),
    ],
)
def test_refusals_are_explained(conversion, hub, status, headers, token, reason):
    hub.interfere = lambda request: request.answer(status, headers=headers)
    assert reason in conversion.error(env={"HF_TOKEN": token})


@pytest.mark.parametrize(
    ("extent", "reason"), [("bytes 1-1/9", "does not send the byte ranges"), ("bytes {0}-{0}/9", "changed on the hub")]
)
def test_wrong_bytes_are_never_used(conversion, hub, extent, reason):
    hub.interfere = lambda request: (
        is_weights(request) and request.answer(206, b"x", {"Content-Range": extent.format(request.first)})
    )
    message = conversion.error()
    assert reason in message and "signature" not in message


def test_missing_shard(conversion, hub):
    del hub.commits[hub.branches["main"]]["model-00002-of-00002.safetensors"]
    assert "model-00002-of-00002.safetensors is missing" in conversion.error()


@pytest.mark.parametrize("source", ["hf:", "hf:org/", "hf:org/a/b", "hf:../model", "hf:org/model@", "hf:org/mo del"])
def test_malformed_names(conversion, hub, source):
    assert "hf:ORG/NAME" in conversion.error(source, status=2)
    assert not hub.requests


def test_unreachable_hub(conversion):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "check the connection" in conversion.error(
            env={"HF_ENDPOINT": "http://{}:{}".format(*deaf.getsockname())}
        )


def test_proxy(conversion, hub):
    conversion.finish(env={"http_proxy": hub.cdn.url, "no_proxy": "", "NO_PROXY": ""})
    assert all(request.handler.path.startswith("http://127.0.0.1:") for request in hub.requests)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl program")
def test_certificates_are_checked(sluice, folder, expected, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Hub(tls) as hub:
        hub.publish(folder)
        conversion = Conversion(sluice, hub, tmp_path)
        assert "set CURL_CA_BUNDLE" in conversion.error()
        assert conversion.finish(env={"REQUESTS_CA_BUNDLE": "", "CURL_CA_BUNDLE": str(certificate)}) == expected


def test_resumes_after_ctrl_c_and_a_commit_that_changes_no_weights(conversion, hub, folder, expected):
    conversion.interrupt_halfway()
    assert "the same command carries on" in conversion.notes
    hub.publish(folder)
    hub.requests.clear()
    assert conversion.finish() == expected
    assert "resuming" in conversion.notes
    assert weight_bytes(hub) < 0.8 * sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.slow
def test_starts_over_when_the_weights_have_changed(conversion, hub, tmp_path):
    conversion.interrupt_halfway()
    hub.publish(write_checkpoint(tmp_path / "later", *random_moe(seed=1, **SIZES), shards=2))
    restarted = conversion.finish()
    assert "starting over" in conversion.notes and "source has changed" in conversion.notes
    assert restarted == conversion.finish("--force")


@pytest.mark.slow
def test_resumes_after_a_kill(conversion, hub, expected):
    journal = conversion.path.with_suffix(".slab.journal")

    def has_records():
        return journal.exists() and journal.stat().st_size > 400  # more than its header

    hub.interfere = lambda request: is_weights(request) and time.sleep(0.1)
    conversion.stop(signal.SIGKILL, has_records)
    assert conversion.finish() == expected
    assert "resuming" in conversion.notes and ": 0 B of" not in conversion.notes


def test_resumes_after_writes_failed(conversion, expected):
    resource = pytest.importorskip("resource")
    conversion.interrupt_halfway()
    limit = (len(expected) * 3 // 4,) * 2
    message = conversion.error(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit), restore_signals=False
    )
    assert "m.slab.partial" in message and "carries on" in message
    assert conversion.finish() == expected


def test_a_file_that_appears_under_the_name_is_kept(conversion, sluice, hub, expected):
    path, arrivals = conversion.path, itertools.count()
    hub.interfere = lambda request: is_weights(request) and next(arrivals) == 20 and not path.write_text("mine")
    message = sluice.error("convert", MODEL, "-o", path, env=hub.env)
    assert path.read_text() == "mine"
    assert f"{path}.partial" in message and "--force" in message
    assert path.with_suffix(".slab.partial").read_bytes() == expected
    hub.requests.clear()
    assert conversion.finish("--force") == expected
    assert weight_bytes(hub) == 0


@pytest.mark.reference
def test_real_hub(sluice, tmp_path):
    model = tmp_path / "smol.slab"
    report = sluice.json("convert", "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "-o", model)
    assert (report["family"], report["source_tensors"]) == ("llama", 272)
    sluice("verify", model)
    assert "Paris" in sluice("run", model, "--raw", "-p", "The capital of France is", "-n", 8, "--temp", 0).stdout
