"""Small chat templates that show tools as each family's published one does, and insist on what it insists on."""
# ruff: noqa: E501

from transformers import AutoTokenizer

HERMES = """
{%- if tools %}<|start|>system
<tools>{{ tools | tojson }}</tools><|end|>{% endif %}
{%- for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ '' + m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% elif enable_thinking %}<think>
{% endif %}{% endif %}"""

LLAMA3 = """
{%- if tools is not none %}{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|start|>{{ 'ipython' if m.role == 'tool' else m.role }}
{% if 'tool_calls' not in m %}{{ m.content }}
{%- elif m.tool_calls | length != 1 %}{{ raise_exception('one call a turn') }}
{%- else %}{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}
{%- endif %}<|end|>{% endfor %}<|start|>assistant"""

MISTRAL = """
{%- macro checked(id) %}{{ id if id | length == 9 else raise_exception('ids have nine characters') }}{% endmacro %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- if m.role == 'tool' %}[TOOL_RESULTS]{{ checked(m.tool_call_id) }}{{ m.content }}
{%- elif m.tool_calls %}[TOOL_CALLS]{% for call in m.tool_calls %}{{ call.function | tojson }}{{ checked(call.id) }}{% endfor %}
{%- else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"""

MISTRAL_ARGS = MISTRAL.replace(
    "{{ call.function | tojson }}", "{{ call.function.name }}[ARGS]{{ call.function.arguments }}"
)

MISTRAL_WITH_ID = MISTRAL.replace(
    "{{ call.function | tojson }}{{ checked(call.id) }}",
    """[{{ (call.function | tojson)[:-1] }}, "id": "{{ checked(call.id) }}"}]""",
)

MISTRAL_ARGS_WITH_ID = MISTRAL.replace(
    "{{ call.function | tojson }}{{ checked(call.id) }}",
    "{{ call.function.name }}[CALL_ID]{{ checked(call.id) }}[ARGS]{{ call.function.arguments | tojson }}",
)

XML = HERMES.replace('{"name": "', "<function=")

MARKS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]


def save_tokenizer(source, folder, template, marks=MARKS, **settings):
    """The tokenizer in `source`, with this template, and special tokens for the marks."""
    tokenizer = AutoTokenizer.from_pretrained(source, **settings)
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
