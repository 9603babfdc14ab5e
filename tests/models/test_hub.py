"""Backbones by their name on the hub. The real client talks to a small server on this machine."""

import hashlib
import http.server
import json
import re
import shutil
import threading
import types

import pytest
import safetensors.numpy
from huggingface_hub import constants

from tests.models.small_models import write_model
from tests.support import free_port
from uda_jax import InputError, train_and_evaluate
from uda_jax.inference.model_file import read_model
from uda_jax.settings.defaults import settings_of

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It serves `lab/model`, whose commits are folders. `asked` holds the files that were downloaded in full."""
    state = types.SimpleNamespace(branches={"main": OLD, OLD: OLD}, asked=[], gated=False, folder=tmp_path / "hub")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            pattern = r"/(\w+/\w+)/resolve/(\w+)/(.+)"
            if not (found := re.fullmatch(pattern, self.path.partition("?")[0])) or found[1] != "lab/model":
                return self.answer(401, {"X-Error-Code": "RepoNotFound"})
            if not (commit := state.branches.get(found[2])):
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            if state.gated:
                return self.answer(401, {"X-Error-Code": "GatedRepo"})
            if not (path := state.folder / commit / (name := found[3])).exists():
                return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            state.asked += [name] * (self.command == "GET" and "Range" not in self.headers)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(path.read_bytes()).hexdigest()}
            return self.answer(200, headers, path.read_bytes())

        do_HEAD = do_GET

        def answer(self, status, headers, body=b""):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        use_port(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield state
        server.shutdown()


def use_port(monkeypatch, port):
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address := f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)


def test_a_run_keeps_to_the_commit_that_it_began_with(hub, make_config, tmp_path, monkeypatch):
    write_model("timm vit", hub.folder / OLD)
    config = make_config(method="auto", model__backbone="lab/model", model__freeze_backbone=True)
    config.model.weights = None
    train_and_evaluate(config, run := tmp_path / "run")
    assert json.loads((run / "config.json").read_text())["config"]["model"]["revisions"] == f"lab/model={OLD}"

    weights = shutil.copytree(hub.folder / OLD, hub.folder / NEW) / "model.safetensors"
    safetensors.numpy.save_file({name: 2 * its for name, its in safetensors.numpy.load_file(weights).items()}, weights)
    hub.branches |= {"main": NEW, NEW: NEW, "v1": OLD}
    shutil.rmtree(tmp_path / "hub_cache")
    train_and_evaluate(config, run)  # With the new weights, it would be refused.
    for name, commit in (("lab/model", NEW), ("lab/model@v1", OLD)):
        config.model.backbone = name
        train_and_evaluate(config, tmp_path / commit)
        assert read_model(tmp_path / commit).config["model.revisions"] == f"{name}={commit}"
    use_port(monkeypatch, free_port())
    train_and_evaluate(config, tmp_path / "offline")


def test_each_failure_has_its_own_remedy_before_any_large_download(hub, monkeypatch):
    def refused(message, **model):
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        with pytest.raises(InputError, match=message):
            settings_of({"model": {"backbone": "lab/model"} | model})

    write_model("timm vit", folder := hub.folder / OLD)
    assert settings_of({"model.backbone": "lab/model"}).data.image_size == 32
    refused("is no vit_b16. Set model.backbone=lab/model", backbone="vit_b16", weights="lab/model")
    refused("lab/other is neither a folder nor a model", backbone="lab/other")
    refused("has no revision 'v9'", backbone="lab/model@v9")
    for config, message in [
        ({"model_type": "swin"}, "the model type swin, which uda-jax cannot build.*FILE.onnx"),
        ({"architecture": "vit_base_patch16_rope_224"}, "timm's vit_base_patch16_rope_224"),
        ({"architecture": "vit_base_patch16_224", "model_args": {"qk_norm": True}}, "with the argument qk_norm"),
        ({"model_type": "vit", "num_channels": 13}, "images with 13 channels"),
        ({"model_type": "vit", "hidden_size": "wide"}, "are not as their library saves them"),
        ({}, "has no config.json of transformers or timm"),
    ]:
        (folder / "config.json").write_text(json.dumps(config))
        refused(message)
    hub.gated = True
    refused("gated model. Accept its terms at https://huggingface.co/lab/model")
    use_port(monkeypatch, free_port())
    refused("Check the network.*hf download lab/model")
    assert set(hub.asked) == {"config.json"}
