"""Chat templates for a `tekken.json`, which has none: mistral-common builds its prompts in code.

Each version has a template of its own, since the gateway tells the format of tool calls by the tags in it.
"""

from string import Template
from types import MappingProxyType

_CONVERSATION = Template(r"""{{- bos_token }}
{%- macro text(content) %}
  {{- content or '' if content is string or not content else content | map(attribute='text') | join('\n\n') }}
{%- endmacro %}
{%- set users = namespace(starts=[]) %}
{%- for message in messages %}
  {%- if message.role == 'user' and (loop.first or loop.previtem.role != 'user') %}
    {%- set users.starts = users.starts + [loop.index0] %}
  {%- endif %}
{%- endfor %}
{%- for message in messages %}
  {%- set is_first = loop.first or loop.previtem.role != message.role %}
  {%- set is_last = loop.last or loop.nextitem.role != message.role %}
  {%- if message.role == 'system' %}
    {{- '[SYSTEM_PROMPT]' + text(message.content) + '[/SYSTEM_PROMPT]' }}
  {%- elif message.role == 'user' %}
    {%- if tools and loop.index0 == users.starts[$tools_at] %}
      {{- '[AVAILABLE_TOOLS][' }}
      {%- for tool in tools %}
        {%- set function = {
          'name': tool.function.name,
          'description': tool.function.description or '',
          'parameters': tool.function.parameters or {},
        } %}
        {{- {'type': 'function', 'function': function} | tojson }}{{ '' if loop.last else ', ' }}
      {%- endfor %}
      {{- '][/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- ('[INST]' if is_first else '\n\n') + text(message.content) + ('[/INST]' if is_last else '') }}
  {%- elif message.role == 'assistant' %}
    $reasoning
    {{- text(message.content).rstrip(' ') }}
    {%- for call in message.tool_calls or [] %}
      {{- $call }}
    {%- endfor %}
    {{- eos_token if is_last else '\n\n' }}
  {%- elif message.role == 'tool' %}
    {{- '[TOOL_RESULTS]' + $result + '[/TOOL_RESULTS]' }}
  {%- else %}
    {{- raise_exception('This model has no role ' + message.role + '.') }}
  {%- endif %}
{%- endfor %}""")
_REASONING = """{%- if message.reasoning_content %}
      {{- '[THINK]' + message.reasoning_content + '[/THINK]' }}
    {%- endif %}"""
_NAME, _ARGUMENTS = "'[TOOL_CALLS]' + call.function.name", "'[ARGS]' + call.function.arguments | tojson"
_LISTED_CALL = """('[TOOL_CALLS][' if loop.first else ', ')
        + {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson
        + (']' if loop.last else '')"""
_RESULT_WITH_ID = "message.tool_call_id + '[TOOL_CONTENT]' + text(message.content)"

# By version: which user turn the tools precede, and the expressions for a call and for a tool's result.
_VERSIONS = MappingProxyType({
    7: (-1, _LISTED_CALL, _RESULT_WITH_ID),
    11: (-1, f"{_NAME} + '[CALL_ID]' + call.id + {_ARGUMENTS}", _RESULT_WITH_ID),
    13: (0, f"{_NAME} + {_ARGUMENTS}", "text(message.content)"),
})  # fmt: skip


def of(version: int, *, can_think: bool) -> str | None:
    if version not in _VERSIONS:
        return None
    tools_at, call, result = _VERSIONS[version]
    reasoning = _REASONING if can_think else ""
    return _CONVERSATION.substitute(tools_at=tools_at, call=call, result=result, reasoning=reasoning)
