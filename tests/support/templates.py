"""Chat templates for tests, each with a habit that some family's template has."""

_TOOLS = "{% for tool in tools or [] %}[tool]{{ tool | tojson }}{% endfor %}"
_CUE = "{% if add_generation_prompt %}[assistant]{% endif %}"
_PARTS = "{% for p in m.content %}{% if p.type == 'text' %}({{ p.text }}){% endif %}{% endfor %}"
HERMES_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"


def template(content="{{ m.content }}", call=HERMES_CALL, tools=_TOOLS, check=""):
    calls = "{% for call in m.tool_calls or [] %}" + call + "{% endfor %}"
    turn = check + "[{{ m.role }}]" + content + calls + "{{ eos_token }}"
    return "{{ bos_token }}" + tools + "{% for m in messages %}" + turn + "{% endfor %}" + _CUE


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not that role.') }}{% endif %}"


# Each comes with the roles whose content it takes only as text, and those only as parts.
ROLES = {"system", "user", "assistant", "tool"}
TEMPLATES = {
    "prints the content": (template(), ROLES, ()),
    "adds to the content": (template("{{ '>' + m['content'] | trim }}"), ROLES, ()),
    "skips what is not text": (template("{{ m.content if m.content is string }}"), ROLES, ()),
    "loops over parts": (template(_PARTS), (), ROLES),
    "loops over parts in a macro": (
        "{% macro show(m) %}" + _PARTS + "{% endmacro %}" + template("{{ show(m) }}"),
        (),
        ROLES,
    ),
    "maps parts": (template("{{ m.content | map(attribute='text') | join('+') }}"), (), ROLES),
    "takes either": (
        template("{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"),
        (),
        (),
    ),
    "wants parts from users": (
        template("{% if m.role == 'user' %}" + _PARTS + "{% else %}{{ m.content }}{% endif %}"),
        ROLES - {"user"},
        {"user"},
    ),
    "gives tojson arguments": (
        template(
            "{{ m.content | tojson(false) }}",
            tools="{{ tools | tojson(true, 2) }}{{ tools | tojson(sort_keys=true) }}",
        ),
        ROLES,
        (),
    ),
    "prints whole calls": (template(call="{{ call | tojson }}"), ROLES, ()),
    "reads every field": (
        template(
            "{{ m.name }}|{{ m.tool_call_id }}|{{ m.reasoning_content }}|{{ m.thinking }}|"
            "{{ 'tool_calls' in m }}{% generation %}{{ m.content }}{% endgeneration %}\n"
            "  {% if mood is not defined %}\n{% for _ in [1] %}{% break %}{% endfor %}{% endif %}"
            "{{ mood }}"
        ),
        ROLES,
        (),
    ),
}
