"""Who gets in: origins, host names and keys. The page's tests try the same in a browser."""

import pytest

from baton_wire.messages import Generate, Reset
from tests.services.gateway.scripted import ScriptedWorker, gateway_for


def status_with(gateway, headers):
    return gateway.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "chrome-extension://a", "Sec-Fetch-Site": "none"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Sec-Fetch-Mode": "cors"}, 200),  # what Node's fetch sends
        ({"Origin": "http://localhost:9", "Host": "localhost:9"}, 200),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "https://proxy.test", "X-Forwarded-Host": "proxy.test"}, 200),
    ],
)
def test_a_post_from_another_origin_is_refused(parrot, headers, status):
    assert status_with(parrot, headers) == status


@pytest.mark.parametrize(
    "host", ["LOCALHOST.:1", "app.localhost", "[::1]:8000", "[::1]", "host.docker.internal"]
)
def test_loopback_answers_to_addresses_and_local_names(parrot, host):
    assert status_with(parrot, {"Host": host}) == 200


@pytest.mark.parametrize("host", [b"a", b"localhost.other.test", b"127.0.0.1.other.test:80", b"\xff[:"])
def test_a_foreign_host_is_refused_with_the_flag_that_allows_it(parrot, host):
    response = parrot.http.get("/status", headers={b"Host": host})
    assert response.status_code == 403 and "--allowed-hosts" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "statuses"),
    [
        ({"allowed_hosts": ("proxy.test",)}, [200, 403]),
        ({"allowed_hosts": ("*",)}, [200, 200]),
        ({"api_key": "sesame"}, [200, 200]),
        ({"api_key": "sesame", "allowed_hosts": ("*.test",)}, [200, 403]),
        ({"host": "0.0.0.0"}, [200, 200]),
        ({"host": "0.0.0.0", "allowed_hosts": ("proxy.test",)}, [200, 403]),
    ],
)
def test_host_is_checked_on_open_loopback_and_wherever_names_are_given(model, flags, statuses):
    hosts = ["Proxy.test:443", "baton-gateway.default.svc:8000"]
    with gateway_for(model, [ScriptedWorker()], **flags) as gateway:
        assert [status_with(gateway, {"Host": host}) for host in hosts] == statuses


def test_no_header_or_salt_leads_to_the_cache_of_another_tenant(model):
    worker = ScriptedWorker()
    worker.says = [2]
    with gateway_for(model, [worker], api_key='["k1", "k2"]') as gateway:

        def salt(key, *tenants, **fields):
            headers = [("Authorization", f"Bearer {key}"), *(("X-Tenant-Id", name) for name in tenants)]
            gateway.http.post("/v1/completions", json={"prompt": "a"} | fields, headers=headers)
            return worker.expect(Generate).salt

        salts = [
            salt("k1"), salt("k2"), salt("k1", "ann"), salt("k2", "ann"), salt("k2", "k1"), salt("k2", ""),
            salt("k1", "ann", "bob"), salt("k1", "bob"), salt("k1", cache_salt="ann"), salt("k1", b"\xff"),
        ]  # fmt: skip
        assert len(set(salts)) == len(salts)
        assert salt("k2", "ann") == salts[3]
        as_anthropic = {"Authorization": "", "X-Api-Key": "k2"}
        gateway.http.post("/v1/completions", json={"prompt": "a"}, headers=as_anthropic)
        assert worker.expect(Generate).salt == salts[1]


def test_only_the_first_key_empties_the_cache_of_all_tenants(model):
    worker = ScriptedWorker()
    with gateway_for(model, [worker], api_key='["k1", "k2"]') as gateway:
        for headers in ({"Authorization": "Bearer k2"}, {"X-Tenant-Id": "ann"}):
            response = gateway.http.post("/reset_prefix_cache", headers=headers)
            assert (response.status_code, response.json()["error"]["code"]) == (403, "operator_only")
        assert gateway.http.post("/reset_prefix_cache").status_code == 200
        worker.expect(Reset)
        assert worker.received.empty()
