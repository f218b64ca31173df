"""Tools, and chat templates that write calls as each family of models does."""


def _tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _template(call):
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}"
        "[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{% endfor %}[assistant]"
    )


TOOLS = [
    _tool("weather", city={"anyOf": [{"type": "string", "enum": ["Köln"]}]}),
    _tool("add", n={"$ref": "#/$defs/n"}),
]
TOOLS[1]["function"]["parameters"]["$defs"] = {"n": {"type": "integer", "minimum": 2, "maximum": 2}}
CALLS = [("weather", {"city": "Köln"}), ("add", {"n": 2})]
TEMPLATES = {
    "hermes": _template("<tool_call>{{ c.function | tojson }}</tool_call>"),
    "qwen_xml": _template("<tool_call><function={{ c.function.name }}></function></tool_call>"),
    "llama3": _template('<|python_tag|>{"parameters": {{ c.function.arguments | tojson }}}'),
    "mistral": _template("[TOOL_CALLS]{{ c | tojson }}"),
    "mistral_args": _template("[TOOL_CALLS]{{ c.function.name }}[ARGS]"),
}
PIECES = [
    *("<think>", "\nHmm\n", "</think>", "\n\nOne moment.\n", "<tool_call>"),
    '\n{"name": "weather", "arguments": {"city": "Köln"}}\n',
    "</tool_call>",
    '\n<tool_call>\n{"name": "add", "arguments": ',
    '{"n": 2}}\n</tool_call>',
]
"""A Hermes turn with reasoning, text and both CALLS."""
