"""Read `GET /metrics` with Prometheus' own parser."""

from prometheus_client.parser import text_string_to_metric_families


def scrape(client, path="/metrics"):
    return parse(client.get(path).raise_for_status().text)


def parse(text):
    """A function that gives the values of one metric's samples with some labels."""
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def values(name, **labels):
        own = (each for each in samples if each.name == f"peft_serve_{name}")
        return [each.value for each in own if each.labels.items() >= labels.items()]

    return values
