"""What the Hugging Face hub refuses is told with its cause. A local server stands in for it."""

import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import llama, run_python

REFUSALS = {
    "org/absent": (401, {"X-Error-Code": "RepoNotFound"}),
    "org/gated": (401, {"X-Error-Code": "GatedRepo"}),
    "org/busy": (429, {}),
    "org/forbidden": (403, {"X-Error-Message": "This token can't read gated models"}),
    "org/disabled": (403, {"X-Error-Message": "Access to this resource is disabled."}),
    "org/down": (503, {}),
}
FOR_ABSENT_FILES = {"org/mirrored": (403, {}), "org/proxied": (404, {}), "org/half-busy": (429, {})}
SCRIPT = """
import json, time, shardviz as sv
time.sleep = lambda seconds: None  # between the library's retries
def outcome(call, *args, **options):
    try:
        return type(call(*args, **options)).__name__
    except OSError as error:
        return f"{error} <- {type(error.__cause__).__name__}"
load = sv.Mesh.fsdp_mesh().load_pretrained
names = "absent gated busy forbidden disabled down dropped".split()
found = {name: outcome(sv.plan, f"org/{name}", "data=1") for name in names}
found["token"] = outcome(load, "org/gated", token="secret", cache_dir="mine")
found["offline"] = outcome(load, "org/gated", cache_dir="mine", local_files_only=True)
found["uncached"] = outcome(load, "org/gated", local_files_only=True)
found |= {name: outcome(load, f"org/{name}") for name in ("mirrored", "proxied", "half-busy")}
print(json.dumps(found))
"""


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `folder` as every repository that it doesn't refuse."""

    def do_HEAD(self):
        repository, _, rest = self.path.strip("/").partition("/resolve/")
        file = self.server.folder / rest.partition("/")[2]
        status, headers = 200, {}
        if repository in REFUSALS and self.headers.get("Authorization") != "Bearer secret":
            status, headers = REFUSALS[repository]
        elif not file.is_file():
            absent = 404, {"X-Error-Code": "EntryNotFound"}
            status, headers = FOR_ABSENT_FILES.get(repository, absent)
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        usual = {"X-Repo-Commit": "a" * 40, "ETag": sha256(body).hexdigest()}
        for name, value in (usual | headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return b"" if repository == "org/dropped" else body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    llama().save_pretrained(folder / "served", max_shard_size="100KB")
    (folder / "served/generation_config.json").unlink()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = folder / "served"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        printed = run_python(
            SCRIPT,
            cwd=folder,
            HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            HF_HOME=str(folder / "home"),
            HF_HUB_CACHE=str(folder / "home/hub"),
            HF_HUB_DISABLE_TELEMETRY="1",
            HF_TOKEN="",
        )
        server.shutdown()
    return json.loads(printed)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("absent", "no such model"),
        ("gated", "is gated"),
        ("busy", "too many requests"),
        ("forbidden", "This token can't read gated models"),
        ("disabled", "has been disabled"),
        ("down", "503"),
        ("dropped", "download of org/dropped's config.json has failed"),
        ("uncached", "is not cached"),
        ("half-busy", "too many requests"),  # which must not pass for a file that isn't there
    ],
)
def test_a_refusal_names_its_cause(outcomes, case, cause):
    assert cause in outcomes[case]
    assert not any(blame in outcomes[case] for blame in ("your connection", "token=", "NoneType"))


@pytest.mark.parametrize("case", ["token", "offline", "mirrored", "proxied"])
def test_a_model_loads(outcomes, case):
    assert outcomes[case] == "LlamaForCausalLM"
