"""For a base model, which has no chat template of its own."""

PLAIN = "plain"
# It needs no token but those that the model knows from pretraining.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
NO_TEMPLATE = (
    "the data holds chats, but the model's tokenizer has no chat template. Set data.chat_template"
    f" to `{PLAIN}`, which writes `User:` and `Assistant:` and ends an answer with the model's own"
    " EOS, or to a Jinja file. Or set model.path to the model's instruction-tuned sibling."
)
