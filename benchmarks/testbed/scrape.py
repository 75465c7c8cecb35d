"""A gateway's `/metrics`, read by Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.testbed.fleet import Fleet


class Scrape:
    def __init__(self, gateway: Fleet) -> None:
        self.text = gateway.http.get("/metrics").raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def total(self, name: str, **labels: str) -> float:
        found = [one for one in self.samples if one.name == name and labels.items() <= one.labels.items()]
        assert found, f"there is no {name} with {labels}"
        return sum(one.value for one in found)
