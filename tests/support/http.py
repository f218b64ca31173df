import json
from concurrent.futures import ThreadPoolExecutor


def payload(inputs, adapter=None, count=12, **parameters):
    parameters = {"adapter_id": adapter, "max_new_tokens": count, **parameters}
    return {"inputs": inputs, "parameters": parameters}


def events(response):
    """A stream's events, as they come."""
    for line in response.iter_lines():
        if line:
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)


def at_once(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
