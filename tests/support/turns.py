"""Tools, and chat templates that write calls as each family of models does."""


def _tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _template(call):
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}"
        "[{{ m.role }}]{% if m.reasoning_content and not loop.last %}"
        "{{ m.reasoning_content }}|{% endif %}"
        "{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )


TOOLS = [
    _tool("weather", city={"anyOf": [{"type": "string", "enum": ["Köln"]}]}),
    _tool("add", n={"$ref": "#/$defs/n"}),
]
TOOLS[1]["function"]["parameters"]["$defs"] = {"n": {"type": "integer", "minimum": 2, "maximum": 2}}
CALLS = [("weather", {"city": "Köln"}), ("add", {"n": 2})]
_NAME = "{{ c.function.name }}"
_JSON = "{{ c.function.arguments | tojson }}"
_EACH = "{% for key, value in c.function.arguments.items() %}"
_BARE = "{{ value if value is string else value | tojson }}"
TEMPLATES = {
    "hermes": _template("<tool_call>{{ c.function | tojson }}</tool_call>"),
    "qwen_xml": _template(
        f"<tool_call><function={_NAME}>{_EACH}<parameter={{{{ key }}}}>{_BARE}</parameter>"
        "{% endfor %}</function></tool_call>"
    ),
    "llama3": _template(
        "{% if loop.first %}<|python_tag|>{% endif %}"
        f'{{"name": "{_NAME}", "parameters": {_JSON}}}'
    ),
    "mistral": _template("[TOOL_CALLS]{{ c | tojson }}"),
    "mistral_args": _template(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}"),
    "learned": _template(f"<run>{_NAME} with ```{_JSON}```</run>"),
}
READ_ONLY = {
    "tags": _template(
        f"<do>{_NAME}\n{_EACH}<k>{{{{ key }}}}</k>\n<v>{_BARE}</v>\n{{% endfor %}}</do>"
    ),
    "quotes": _template(
        f"<|do>{_NAME}({_EACH}{{{{ key }}}}="
        "{{ '<q>' ~ value ~ '<q>' if value is string else value }}{{ ', ' if not loop.last }}"
        "{% endfor %})<do|>"
    ),
    "ids": _template(f"<call>{_NAME}:{{{{ c.id }}}}<with>{_JSON}<done>"),
}
"""Formats that are learned, and that no grammar enforces."""
PIECES = [
    *("<think>", "\nHmm\n", "</think>", "\n\nOne moment.\n", "<tool_call>"),
    '\n{"name": "weather", "arguments": {"city": "Köln"}}\n',
    "</tool_call>",
    '\n<tool_call>\n{"name": "add", "arguments": ',
    '{"n": 2}}\n</tool_call>',
]
"""A Hermes turn with reasoning, text and both CALLS."""
