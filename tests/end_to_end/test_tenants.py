"""With real workers, a tenant learns nothing from the cache about the prompts of another."""

from benchmarks.testbed.answers import body
from benchmarks.testbed.fleet import Fleet
from benchmarks.testbed.prompts import random_prompt

OPENING = random_prompt(200)[:40]
SECRET, WRONG = ([*OPENING, *[token] * 120] for token in (100, 101))


def test_a_right_guess_at_anothers_prompt_is_cached_like_a_wrong_one(tiny_llama):
    with Fleet(tiny_llama, gateway=["--api-key", "first-key", "--api-key", "second-key"]) as fleet:

        def cached(prompt, key, tenant=None, **fields):
            headers = {"Authorization": f"Bearer {key}"} | ({"X-Tenant-Id": tenant} if tenant else {})
            response = fleet.http.post("/v1/completions", json=body(fleet, prompt, **fields), headers=headers)
            return response.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        for salt, fields in (("generating", {}), ("scoring", {"echo": True})):
            fields["cache_salt"] = salt
            assert cached(SECRET, "first-key", "ann", **fields) == 0
            assert cached(SECRET, "first-key", "ann", **fields) > len(OPENING)
            for guesser in (("second-key", "ann"), ("second-key",), ("first-key", "bob"), ("first-key",)):
                cached([*OPENING, 5], *guesser, **fields)
                assert cached(SECRET, *guesser, **fields) == cached(WRONG, *guesser, **fields) <= len(OPENING)

        shown = [fleet.http.get(path).text for path in ("/metrics", "/status")]
        shown += [service.log() for service in (fleet.gateway, *fleet.workers)]
        assert not any("first-key" in text or "second-key" in text for text in shown)
