"""The Kustomize component, its examples and the chart, against a real API server."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from yarl import URL

from detproxy import __version__
from detproxy.config import BackendSettings, Limits, Settings
from detproxy.engines import ENGINES
from detproxy.stores import store_at
from tests.support.manifests import (
    checked_settings,
    data_of,
    of_kind,
    parsed,
    pod_of,
    proxy_of,
    selected,
)
from tests.support.redis import TOOLS

ROOT = Path(__file__).parents[2]
KUSTOMIZE = ROOT / "deploy/kustomize"
CHART = ROOT / "deploy/helm/detproxy"
FILES = Path(__file__).with_name("kubernetes")
VARIANTS = yaml.safe_load((FILES / "variants.yaml").read_text())
MANUAL = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)


def users_secret(name):
    data = {"store-password": "cGFzc3dvcmQ="}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}


def from_manual(name):
    [text] = [text for text in MANUAL if text.startswith(f"# {name}\n")]
    return text


def assert_services_reach_ports(objects):
    for spec in (service["spec"] for service in of_kind(objects, "Service")):
        [pod] = map(pod_of, selected(objects, spec["selector"]))
        containers = pod.get("initContainers", []) + pod["containers"]
        ports = [value for c in containers for port in c["ports"] for value in port.values()]
        assert all(port.get("targetPort", port["port"]) in ports for port in spec["ports"])


def assert_outlasts_the_drain(pod, settings):
    hold = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert settings.timeouts.drain < hold <= pod["terminationGracePeriodSeconds"] - 10


@pytest.fixture
def overlay(cluster, tmp_path):
    """Builds the manual's kustomization over a user's manifests."""

    def build(manifests, check=True):
        shutil.copytree(KUSTOMIZE, tmp_path / "detproxy")
        (tmp_path / "engine.yaml").write_text(manifests)
        for name in ("kustomization.yaml", "config.yaml"):
            (tmp_path / name).write_text(from_manual(name))
        return cluster.run("kubectl", "kustomize", tmp_path, check=check)

    return build


@pytest.fixture
def helm(cluster):
    def run(command, *options, values=None, check=True):
        given = json.dumps(VARIANTS["least"] | (values or {}))
        arguments = (command, "pins", CHART, "-f-", *options)
        return cluster.run("helm", *arguments, stdin=given, check=check)

    return run


@pytest.fixture(scope="module")
def monitoring_kinds(cluster):
    cluster.apply("default", parsed((FILES / "crds.yaml").read_text()))
    cluster.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")


@pytest.mark.parametrize("example", sorted(path.name for path in KUSTOMIZE.glob("examples/*")))
async def test_an_example_is_accepted_and_its_parts_find_each_other(cluster, example, tmp_path):
    built = cluster.run("kubectl", "kustomize", KUSTOMIZE / "examples" / example)
    assert not built.stderr
    objects = [*parsed(built.stdout), users_secret("detproxy")]
    cluster.apply(cluster.namespace("baseline"), objects)
    settings = await checked_settings(objects, tmp_path)
    assert settings.revision and settings.store_password == "password"
    assert_services_reach_ports(objects)

    pod, proxy = proxy_of(objects)
    assert proxy["image"] == f"detproxy:{__version__}"
    services = {found["metadata"]["name"]: found["spec"] for found in of_kind(objects, "Service")}
    [strict_url] = map(URL, settings.strict.replicas)
    assert services[strict_url.host]["clusterIP"] == "None"
    [strict] = map(pod_of, selected(objects, services[strict_url.host]["selector"]))
    for url, engine in ((URL(settings.upstream[0]), pod), (strict_url, strict)):
        assert url.port == engine["containers"][0]["ports"][0]["containerPort"]
        assert_outlasts_the_drain(engine, settings)

    assert URL(settings.store).host in services
    [policy] = of_kind(objects, "NetworkPolicy")
    admitted = policy["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"]
    assert [pod_of(found) for found in selected(objects, admitted)] == [pod]


async def test_the_component_joins_an_existing_restricted_deployment(cluster, overlay, tmp_path):
    built = overlay((FILES / "existing.yaml").read_text())
    objects = [*parsed(built.stdout), users_secret("detproxy")]
    cluster.apply(cluster.namespace("restricted"), objects)
    pod, proxy = proxy_of(objects)

    assert_outlasts_the_drain(pod, await checked_settings(objects, tmp_path))
    assert [container["name"] for container in pod["initContainers"]] == ["detproxy", "fetch"]
    assert pod["containers"][0]["readinessProbe"]["httpGet"]["path"] == "/health"
    assert proxy["image"] == f"registry.example.com/detproxy:{__version__}"
    assert proxy["startupProbe"]["httpGet"]["path"] == "/-/healthy"  # /-/ready could deadlock
    targets = {
        found["metadata"]["name"]: found["spec"]["ports"][0].get("targetPort")
        for found in of_kind(objects, "Service")
    }
    assert (targets["mine"], targets["other"]) == ("detproxy", 8080)


def test_the_component_refuses_an_engine_without_a_readiness_probe(overlay):
    manifests = (FILES / "existing.yaml").read_text().replace("readinessProbe", "livenessProbe")
    built = overlay(manifests, check=False)
    assert built.returncode and "readinessProbe" in built.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("runAsNonRoot: true", "", "PodSecurity"), ("volumeMounts", "volumeMount", "volumeMount")],
)
def test_the_server_refuses_a_root_pod_and_a_misspelt_field(cluster, right, wrong, complaint):
    objects = parsed((FILES / "existing.yaml").read_text().replace(right, wrong))
    applied = cluster.apply(cluster.namespace("restricted"), objects, check=False)
    assert applied.returncode and complaint in applied.stderr


@pytest.mark.parametrize("variant", [*VARIANTS, "manual"])
async def test_a_variant_of_the_chart_is_accepted(
    cluster, helm, monitoring_kinds, variant, tmp_path
):
    values = VARIANTS.get(variant) or yaml.safe_load(from_manual("values.yaml"))
    objects = [*parsed(helm("template", values=values).stdout), users_secret("mine")]
    cluster.apply(cluster.namespace("restricted"), objects)
    settings = await checked_settings(objects, tmp_path)

    assert_services_reach_ports(objects)
    assert settings.timeouts.drain == values.get("drainSeconds", 120)
    assert settings.timeouts.drain < proxy_of(objects)[0]["terminationGracePeriodSeconds"]
    external = values.get("redis", {}).get("url")
    assert settings.store == (external or "redis://pins-detproxy-redis:6379/0")
    assert bool(of_kind(objects, "StatefulSet")) != bool(external)
    assert bool(settings.store_password) != variant.endswith("without-password")
    for policy in of_kind(objects, "NetworkPolicy"):
        assert all(rule["from"] for rule in policy["spec"]["ingress"])


def test_the_chart_carries_the_rules_and_dashboards_unchanged(helm):
    objects = parsed(helm("template", values=VARIANTS["everything"]).stdout)
    [rules] = of_kind(objects, "PrometheusRule")
    assert rules["spec"] == yaml.safe_load((CHART / "rules/alerts.yaml").read_text())
    dashboards = {
        name: json.loads(text)
        for found in of_kind(objects, "ConfigMap")
        if "grafana_dashboard" in found["metadata"]["labels"]
        for name, text in found["data"].items()
    }
    assert dashboards
    assert dashboards == {
        p.name: json.loads(p.read_text()) for p in CHART.glob("dashboards/*.json")
    }

    [monitor] = of_kind(objects, "ServiceMonitor")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    [scraped] = [
        s for s in of_kind(objects, "Service") if wanted <= s["metadata"]["labels"].items()
    ]
    assert scraped["spec"]["ports"][0]["name"] == monitor["spec"]["endpoints"][0]["port"]


def test_an_upgrade_keeps_the_password_and_replaces_only_the_pods_it_must(cluster, helm):
    namespace = cluster.namespace("restricted")

    def state_after(command, **values):
        helm(command, "-n", namespace, values=values)
        found = cluster.run("kubectl", "-n", namespace, "get", "secret,deploy,sts", "-ojson")
        objects = json.loads(found.stdout)["items"]
        [proxy], [redis] = of_kind(objects, "Deployment"), of_kind(objects, "StatefulSet")
        password = data_of(objects, "Secret", "pins-detproxy")["store-password"]
        return password, proxy["metadata"]["generation"], redis["metadata"]["generation"]

    password, *_ = state_after("install")
    assert len(password) == 32
    assert state_after("upgrade") == (password, 1, 1)
    config = VARIANTS["least"]["config"] | {"ttl": "1d"}
    assert state_after("upgrade", config=config) == (password, 2, 1)
    assert state_after("upgrade", config=config, secret={"storePassword": "new"}) == ("new", 3, 2)


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ("replica=3", "replica"),
        ("replicas=many", "replicas"),
        ("drainSeconds=1", "drainSeconds"),
        ("config.backends=null", "backends"),
        ("config.backends[1].upstream=http://other:8000", "revision"),
        ("config.backends[0].upstream=llama:8000", "upstream"),
        ("config.backends[0].engine=vlm", "engine"),
        ("config.backends[0].api_key=key", "api_key"),
        ("config.audit_rate=2", "audit_rate"),
        ("config.audit_rate=1.5", "audit_rate"),
        ("config.timeouts.drain=1h", "drain"),
        ("redis.url=redis://:password@redis:6379", "url"),
    ],
)
def test_the_schema_refuses_a_wrong_value(helm, wrong, named):
    done = helm("template", "--set", wrong, check=False)
    assert done.returncode and "schema" in done.stderr and named in done.stderr


async def test_the_bundled_redis_passes_its_probe_and_loses_no_pin(cluster, helm, start_redis):
    built = cluster.run("kubectl", "kustomize", KUSTOMIZE / "redis"), helm("template")
    [ours], [charts] = (
        pod_of(*of_kind(parsed(b.stdout), "StatefulSet"))["containers"] for b in built
    )
    assert (ours["args"], ours["readinessProbe"]) == (charts["args"], charts["readinessProbe"])
    password = VARIANTS["everything"]["secret"]["storePassword"]
    local = {"/data": ".", "$(REDISCLI_AUTH)": password}
    server = await start_redis(*(local.get(word, word) for word in ours["args"]), password=password)
    store = store_at(server.url, password=password)
    await store.open(create=False)
    warnings = await store.warnings()
    await store.close()
    assert not warnings

    *shell, probe = ours["readinessProbe"]["exec"]["command"]
    cli = (TOOLS / "redis-server").resolve().with_name("redis-cli")
    probe = probe.replace("redis-cli", f"{shlex.quote(str(cli))} -p {server.port}")
    cluster.run("env", f"REDISCLI_AUTH={password}", *shell, probe)
    assert cluster.run(*shell, probe, check=False).returncode


def test_an_existing_secret_excludes_secret_values(helm):
    done = helm("template", values={"secret": {"existing": "mine", "adminToken": "a"}}, check=False)
    assert done.returncode and "secret.existing" in done.stderr


def test_the_chart_keeps_up_with_the_proxy():
    schema = json.loads((CHART / "values.schema.json").read_text())
    backend = schema["definitions"]["backend"]["properties"]
    assert {*backend, "api_key"} == set(BackendSettings.model_fields)
    assert backend["engine"]["enum"] == ["auto", *ENGINES]
    ours = {"listen", "admin", "admin_token", "admin_token_file", "store", "store_password"}
    offered = set(schema["properties"]["config"]["properties"])
    assert offered == Settings.model_fields.keys() - BackendSettings.model_fields.keys() - ours
    limits = schema["properties"]["config"]["properties"]["limits"]["properties"]
    assert {*limits, "store"} == set(Limits.model_fields)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
