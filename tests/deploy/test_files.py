"""The deployment files are valid, and say what the `baton` command understands."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from baton.cli import parse
from baton.flags import flags_of, read
from baton.serve.command import DEFAULT_MODEL, SERVE_GROUPS, ServeSettings
from baton_engine.settings import EngineSettings
from baton_gateway.settings import GatewaySettings
from tests.deploy.compose import compose_command
from tests.paths import ROOT

ROLES = ("gateway", "prefill", "decode")
DNS_SECONDS = 30


def run(tool, *words, env=None):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    done = subprocess.run([tool, *words], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose(*flags, **variables):
    words = ["--env-file", os.devnull, *flags, "config", "--format", "json"]
    finding_docker = {
        name: os.environ[name] for name in ("PATH", "HOME", "DOCKER_CONFIG") if name in os.environ
    }
    return json.loads(run(*compose_command(), *words, env=finding_docker | variables))


def published(services):
    ports = ((name, port) for name, service in services.items() for port in service.get("ports", ()))
    return {(name, port["host_ip"], port["published"]) for name, port in ports}


def test_compose_publishes_only_the_gateway_and_only_on_loopback():
    services = compose("--profile", "guidellm")["services"]
    assert published(services) == {("gateway", "127.0.0.1", "8000")}
    assert [parse(services[role]["command"])[0].model for role in ROLES] == [DEFAULT_MODEL] * 3


@pytest.mark.parametrize(
    "variables",
    [{}, {"BATON_API_KEY": "sesame"}, {"BATON_API_KEY": '["a", "sesame"]', "PROMETHEUS_API_KEY": "sesame"}],
)
def test_the_monitoring_profile_mounts_what_its_files_refer_to(variables):
    project = compose("--profile", "monitoring", **variables)
    services = project["services"]
    assert published(services) == {("gateway", "127.0.0.1", "8000"), ("grafana", "127.0.0.1", "3000")}
    mounts = {
        mount["target"]: Path(mount["source"])
        for name in ("prometheus", "grafana")
        for mount in services[name]["volumes"]
    }

    (job,) = yaml.safe_load(mounts["/etc/prometheus/prometheus.yml"].read_text())["scrape_configs"]
    (key,) = services["prometheus"]["configs"]
    assert key["target"] == job["authorization"]["credentials_file"]
    assert project["configs"][key["source"]]["content"].strip() == ("sesame" if variables else "")

    (listing,) = mounts["/etc/grafana/provisioning"].glob("dashboards/*")
    (provider,) = yaml.safe_load(listing.read_text())["providers"]
    folder, _, name = services["grafana"]["environment"][
        "GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"
    ].rpartition("/")
    assert folder == provider["options"]["path"]
    assert (mounts[folder] / name).is_file()


def test_the_gpu_file_takes_the_usual_torch_and_gives_a_device_to_the_workers_alone():
    files = ("--file", "docker-compose.yml", "--file", "docker-compose.gpu.yml")
    services = compose(*files)["services"]
    assert "deploy" not in services["gateway"]
    for role in ("prefill", "decode"):
        assert services[role]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert services["prepare"]["build"]["args"]["TORCH_INDEX"] == ""
    (image,) = {service["image"] for service in services.values()}
    other = compose(*files, TORCH_CUDA="cu126")["services"]["prepare"]
    assert other["build"]["args"]["TORCH_INDEX"].endswith("/whl/cu126")
    assert len({compose()["services"]["decode"]["image"], image, other["image"]}) == 3


def test_the_rag_file_gives_each_model_its_own_workers_and_settings():
    files = ("--file", "docker-compose.yml", "--file", "docker-compose.rag.yml")
    variables = {"EMBEDDER": "my embedder", "EMBEDDER_FLAGS": "--dtype float32", "BATON_QUANTIZATION": "int4"}
    services = compose(*files, **variables)["services"]
    assert published(services) == {("gateway", "127.0.0.1", "8000")}
    chat, *others = parse(services["gateway"]["command"])[0].models
    assert [each.model for each in (chat, *others)] == services["prepare"]["command"]
    for model, name, dtype in zip(others, ("embedder", "reranker"), ("float32", None), strict=True):
        (address,), worker = model.prefill, parse(services[name]["command"])[0]
        assert (address.host, address.port, model.model) == (name, worker.listen.port, worker.model)
        assert worker.dtype == dtype and "BATON_QUANTIZATION" not in services[name]["environment"]


def test_up_builds_the_present_code_and_a_load_test_leaves_the_fleet_alone():
    services = compose("--profile", "guidellm")["services"]
    assert services["prepare"]["pull_policy"] == services["guidellm"]["pull_policy"] == "build"
    assert {services[role]["image"] for role in ROLES} == {services["prepare"]["image"]}
    assert "depends_on" not in services["guidellm"]
    volume, _ = services["guidellm"]["volumes"]
    assert services["guidellm"]["environment"]["GUIDELLM__DEFAULT_RESULTS_DIR"] == volume["target"]


def test_the_build_takes_its_indexes_from_the_environment():
    indexes = {"PIP_INDEX_URL": "https://mirror.test/simple", "TORCH_INDEX": "https://mirror.test/cpu"}
    services = compose("--profile", "guidellm", **indexes)["services"]
    assert services["prepare"]["build"]["args"] == services["guidellm"]["build"]["args"] == indexes


def test_the_image_installs_dependencies_and_compiles_kernels_before_it_copies_the_python():
    """Otherwise each changed line of Python would cost those minutes again."""
    cached, rest = (ROOT / "Dockerfile").read_text().split("\nCOPY . ")
    sources = set(re.findall(r"^COPY (.+) \S+$", cached, re.MULTILINE))
    assert sources == {"constraints.txt", "pyproject.toml", "config/baton_config/version.py", "kernels/csrc"}
    assert "pip install --requirement" in cached and "pip wheel" in cached
    assert "--update=none" in rest  # which leaves the kernels' sources older than their objects


def test_a_wrong_model_stops_compose_before_anything_that_restarts(tiny_llama, tmp_path):
    def prepare(model):
        services = compose(MODEL=str(model))["services"]
        assert services["prepare"]["restart"] == "no"
        for role in ("prefill", "decode"):
            assert services[role]["depends_on"]["prepare"]["condition"] == "service_completed_successfully"
        words = [sys.executable, *services["prepare"]["entrypoint"][1:], *services["prepare"]["command"]]
        return subprocess.run(words, capture_output=True, text=True)

    assert prepare(tiny_llama).returncode == 0
    refused = prepare(tmp_path)
    assert refused.returncode == 1 and "has no config.json" in refused.stderr


def test_compose_hands_the_model_and_variables_to_every_role():
    variables = {
        "BATON_KV_CACHE_DTYPE": "int8",
        "HF_TOKEN": "token",
        "HF_ENDPOINT": "a",
        "HF_HUB_OFFLINE": "1",
    }
    services = compose(MODEL="owner/name", **variables)["services"]
    for role in ROLES:
        assert parse(services[role]["command"])[0].model == "owner/name"
        given = {name: value for name, value in services[role]["environment"].items() if value is not None}
        assert given == variables | {"BATON_ALLOWED_HOSTS": "gateway,"}


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({}, ("gateway",)),
        ({"BATON_ALLOWED_HOSTS": "a.test,b.test"}, ("gateway", "a.test", "b.test")),
        ({"BATON_API_KEY": "sesame"}, ("gateway", "*")),
    ],
)
def test_the_published_port_checks_host_unless_there_is_a_key(variables, names, monkeypatch):
    gateway = compose(**variables)["services"]["gateway"]
    monkeypatch.setenv("BATON_ALLOWED_HOSTS", gateway["environment"]["BATON_ALLOWED_HOSTS"])
    assert read(GatewaySettings, parse(gateway["command"])[0]).allowed_hosts == names


def test_compose_lists_every_setting():
    set_by_the_file = {"BATON_HOST", "BATON_PORT", "BATON_CACHE_DIR", "BATON_INSECURE_TRANSPORT"}
    across_machines = {"BATON_NNODES", "BATON_NODE_RANK", "BATON_MASTER_ADDR", "BATON_MASTER_PORT"}
    listed = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["x-service"]["environment"]
    assert {name for name in listed if name.startswith("BATON_")} == {
        flag.variable for flag in flags_of(*SERVE_GROUPS)
    } - set_by_the_file - across_machines - {flag.variable for flag in flags_of(ServeSettings)}


@pytest.fixture(scope="module")
def manifests():
    return list(yaml.safe_load_all(run("kubectl", "kustomize", "deploy/kubernetes")))


def test_manifests_match_the_kubernetes_schemas(manifests):
    assert len(manifests) > len(ROLES)
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_the_components_give_both_workers_a_volume_of_kv_and_ranks(tmp_path):
    file = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "copy") / "kustomization.yaml"
    file.write_text(file.read_text().replace("[]", "[components/kv-disk, components/ranks]"))
    manifests = list(yaml.safe_load_all(run("kubectl", "kustomize", str(file.parent))))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    (settings,) = (each["data"] for each in manifests if each["kind"] == "ConfigMap")
    assert settings.keys() - {"MODEL"} <= {flag.variable for flag in flags_of(EngineSettings)}
    assert settings["BATON_TENSOR_PARALLEL_SIZE"] == "2"
    pods = {
        each["metadata"]["name"]: each["spec"]["template"]
        for each in manifests
        if each["kind"] == "Deployment"
    }
    for role in ("prefill", "decode"):
        mounts = pods[f"baton-{role}"]["spec"]["containers"][0]["volumeMounts"]
        assert {"name": "kv", "mountPath": settings["BATON_KV_DISK_CACHE"]} in mounts


def test_the_rag_component_puts_each_encoder_where_the_gateway_looks_for_it(tmp_path):
    file = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "copy") / "kustomization.yaml"
    file.write_text(file.read_text().replace("[]", "[components/rag]"))
    manifests = list(yaml.safe_load_all(run("kubectl", "kustomize", str(file.parent))))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    named = {(each["kind"], each["metadata"]["name"]): each.get("spec") or each["data"] for each in manifests}

    def arguments(name):
        (container,) = named["Deployment", name]["template"]["spec"]["containers"]
        assert container["image"].startswith("registry.example.com/")
        line = " ".join(container["args"])
        for source in filter(None, (each.get("configMapRef") for each in container["envFrom"])):
            for variable, value in named["ConfigMap", source["name"]].items():
                line = line.replace(f"$({variable})", value)
        assert "$" not in line
        return parse(line.split())[0]

    _, embedder, reranker = arguments("baton-gateway").models
    (allowed,) = named["NetworkPolicy", "baton-encoders"]["podSelector"]["matchExpressions"]
    for model in (embedder, reranker):
        (address,) = model.prefill
        worker, labels = arguments(address.host), named["Service", address.host]["selector"]
        assert (worker.model, worker.revision, worker.listen.port) == (model.model, "main", address.port)
        assert labels == named["Deployment", address.host]["template"]["metadata"]["labels"]
        assert labels[allowed["key"]] in allowed["values"]
        assert named["HorizontalPodAutoscaler", address.host]["scaleTargetRef"]["name"] == address.host


def test_the_keda_component_replaces_the_workers_autoscalers(tmp_path):
    file = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "copy") / "kustomization.yaml"
    file.write_text(file.read_text().replace("[]", "[components/keda]"))
    manifests = yaml.safe_load_all(run("kubectl", "kustomize", str(file.parent)))
    scalers = [
        (each["spec"]["scaleTargetRef"]["name"], each["kind"])
        for each in manifests
        if "scaleTargetRef" in each.get("spec", {})
    ]
    assert sorted(scalers) == [
        ("baton-decode", "ScaledObject"),
        ("baton-gateway", "HorizontalPodAutoscaler"),
        ("baton-prefill", "ScaledObject"),
    ]


def test_the_gateway_looks_for_workers_where_they_listen(manifests):
    named = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in manifests if "spec" in each}
    pods = {role: named["Deployment", f"baton-{role}"]["template"] for role in ROLES}
    arguments = {role: parse(pod["spec"]["containers"][0]["args"])[0] for role, pod in pods.items()}
    for role in ("prefill", "decode"):
        (address,) = getattr(arguments["gateway"], role)
        service, (rule,) = named["Service", address.host], named["NetworkPolicy", address.host]["ingress"]
        assert service["clusterIP"] == "None"
        assert service["selector"] == pods[role]["metadata"]["labels"]
        assert address.port == arguments[role].listen.port == rule["ports"][0]["port"]
        assert not arguments[role].insecure_transport
        assert arguments[role].listen.host == arguments["gateway"].host == "::"
        rollout = named["Deployment", address.host]
        assert rollout["minReadySeconds"] > DNS_SECONDS
        assert rollout["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
        for probe in ("startupProbe", "livenessProbe"):
            _, *words = pods[role]["spec"]["containers"][0][probe]["exec"]["command"]
            assert parse(words)[0].address.port == address.port


def test_the_workflow_passes_actionlint():
    assert run("actionlint", ".github/workflows/ci.yml") == ""
